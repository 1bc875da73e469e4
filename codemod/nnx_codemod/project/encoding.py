"""Between a Python file's bytes and the plain text that the compiler works on."""

from __future__ import annotations

import difflib
import io
import tokenize
from collections import Counter

from nnx_codemod.project.sources import SourceError


def split_lines(text: str) -> list[str]:
    """Lines with their endings, split where Python splits them: `str.splitlines` also splits at form feeds."""
    return io.StringIO(text, newline="").readlines()


def normalize_newlines(text: str) -> str:
    return io.StringIO(text, newline=None).read()


def searchable(data: bytes) -> bytes:
    """Without byte-order mark, nulls and carriage returns, so that a search finds Linen in a UTF-16 file too."""
    return (
        data.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    )


class ScriptFile:
    """A `.py` file, which remembers its encoding, byte-order mark and newlines."""

    def __init__(self, data: bytes):
        # Unlike Python itself, `tokenize` refuses Latin-1 in the lines up to the `# coding:` comment.
        lines = data.decode(errors="replace").encode().splitlines(keepends=True)
        try:
            self._encoding = tokenize.detect_encoding(iter(lines).__next__)[0]
            self._decoded = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise SourceError(
                f"line {line} is not valid {error.encoding}; "
                "save the file as UTF-8, or declare its encoding in a `# coding:` line (Python cannot run UTF-16)"
            ) from None
        except (SyntaxError, LookupError, UnicodeError) as error:
            raise SourceError(f"has a bad `# coding:` line ({error})") from None
        self.text = normalize_newlines(self._decoded).removesuffix("\n") + "\n"

    def encode(self, text: str) -> bytes:
        """The bytes of this file after its text became `text`."""
        restored = self._restore_newlines(text) if "\r" in self._decoded else text
        if not self._decoded.endswith(("\n", "\r")):
            restored = restored.removesuffix("\n").removesuffix("\r")
        try:
            return restored.encode(self._encoding)
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise SourceError(
                f"the new code contains {character!a}, which {self._encoding} cannot hold; save the file as UTF-8"
            ) from None

    def _restore_newlines(self, text: str) -> str:
        """Unchanged lines keep their endings, and the others get the file's commonest."""
        endings = [line[len(line.rstrip("\r\n")) :] for line in split_lines(self._decoded)]
        (usual, _), *others = Counter(filter(None, endings)).most_common()
        if not others:
            return text.replace("\n", usual)
        old, new = self.text.split("\n")[:-1], text.split("\n")[:-1]
        blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        kept = {block.b + i: endings[block.a + i] for block in blocks for i in range(block.size)}
        return "".join(line + (kept.get(index) or usual) for index, line in enumerate(new))
