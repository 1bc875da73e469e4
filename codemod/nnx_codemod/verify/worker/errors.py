"""Exceptions of the user's code in one line."""

from __future__ import annotations

import traceback

from nnx_codemod.verify.worker.worlds import Version

_MAX_LENGTH = 400


def explain(error: BaseException, version: Version) -> str:
    message = " ".join(str(error).split("\n\n")[0].split())
    if len(message) > _MAX_LENGTH:
        message = message[:_MAX_LENGTH] + "..."
    frames = [
        (version.own_file(f.f_code.co_filename), line) for f, line in traceback.walk_tb(error.__traceback__)
    ]
    places = [f" at {file}:{line}" for file, line in frames if file]
    return f"{type(error).__name__}{''.join(places[-1:])}: {message}"
