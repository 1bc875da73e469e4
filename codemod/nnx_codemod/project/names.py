"""Names for new code that do not clash with the project's own."""

from collections.abc import Container


def free_name(wish: str, taken: Container[str]) -> str:
    while wish in taken:
        wish += "_"
    return wish


def words_in(code: str) -> list[str]:
    """Its names and numbers, in their order."""
    return "".join(letter if letter.isalnum() or letter == "_" else " " for letter in code).split()
