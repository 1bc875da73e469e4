"""Every reason for a fallback or a note, with what the user can do about it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Code:
    title: str
    why: str
    remedy: str


CODES: dict[str, Code] = {
    "skipped": Code(
        "Excluded by the user",
        "The class or its file is marked `# nnx-codemod: skip`, or is excluded by the configuration.",
        "Remove the marker to convert it.",
    ),
    "verification-failed": Code(
        "The converted class did not match the original",
        "`--verify` ran both versions and found a difference, so the conversion was dropped.",
        "This is a bug in nnx-codemod; please report it with the message.",
    ),
    "internal-error": Code(
        "A bug in nnx-codemod",
        "The tool raised an exception while converting this class, and left the class as it was.",
        "Please report it with the message and, if you can, the class.",
    ),
}
