"""Names for new code that do not clash with the project's own."""

from collections.abc import Container


def free_name(wish: str, taken: Container[str]) -> str:
    while wish in taken:
        wish += "_"
    return wish
