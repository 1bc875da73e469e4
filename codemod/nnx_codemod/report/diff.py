"""Changes as a unified diff that `git apply` and `patch -p1` accept."""

from __future__ import annotations

import difflib
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from nnx_codemod.project.disk import Change

_NEEDS_QUOTING = re.compile(rb'[\x00-\x1f\x7f"\\]')


def unified_diff(changes: Iterable[Change], base: Path) -> bytes:
    """In bytes, since the files may differ in encoding and newlines. Paths are relative to `base`."""
    lines: list[bytes] = []
    for change in changes:
        name = os.fsencode(change.path.relative_to(base).as_posix())
        before, after = io.BytesIO(change.before).readlines(), io.BytesIO(change.after).readlines()
        lines += difflib.diff_bytes(
            difflib.unified_diff, before, after, _header(b"a/" + name), _header(b"b/" + name)
        )
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _header(name: bytes) -> bytes:
    if _NEEDS_QUOTING.search(name):
        return b'"%b"' % _NEEDS_QUOTING.sub(lambda match: b"\\%03o" % match[0][0], name)
    return name + b"\t" if b" " in name else name
