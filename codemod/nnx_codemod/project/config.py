"""Reads `[tool.nnx-codemod]`, and the settings of the project's formatter."""

from __future__ import annotations

import functools
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnx_codemod.project.layout import repository_top
from nnx_codemod.project.sources import ProjectError, Style

_QUOTES = {"double": '"', "single": "'", "preserve": None}
_POSITIVE = "a positive integer", lambda value: type(value) is int and value > 0
#: For each key, what it must be, and the test for that.
_KEYS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "exclude": ("a list of patterns", lambda v: isinstance(v, list) and all(isinstance(x, str) for x in v)),
    "line-length": _POSITIVE,
    "quote-style": ('one of "double", "single" and "preserve"', lambda value: value in list(_QUOTES)),
    "step-size": _POSITIVE,
}


@dataclass(frozen=True)
class Config:
    #: The folder that `exclude` is relative to.
    folder: Path
    exclude: tuple[str, ...] = ()
    step_size: int = 10
    line_length: int | None = None
    quote_style: str | None = None


class Settings:
    """The settings for each folder of a project. The nearest file that has some wins."""

    def __init__(self, root: Path):
        self._top = repository_top(root) or root
        self._load = functools.cache(_read_toml)

    def config(self, folder: Path) -> Config:
        for parent in self._upwards(folder):
            table = self._tools(parent).get("nnx-codemod")
            if table is not None:
                return _checked_config(table, parent / "pyproject.toml")
        return Config(folder)

    def style(self, folder: Path) -> Style:
        style = next(filter(None, map(self._formatter_style, self._upwards(folder))), Style())
        config = self.config(folder)
        quote = _QUOTES[config.quote_style] if config.quote_style else style.quote
        return Style(config.line_length or style.line_length, quote)

    def _upwards(self, folder: Path) -> list[Path]:
        folders = [folder, *folder.parents]
        return folders[: folders.index(self._top) + 1] if self._top in folders else folders

    def _formatter_style(self, folder: Path) -> Style | None:
        tools = self._tools(folder)
        for name in ("pyink", "black"):
            if name in tools:
                return _black_style(_table(tools, name))
        for name in (".ruff.toml", "ruff.toml"):
            if settings := self._load(folder / name):
                return _ruff_style(settings)
        return _ruff_style(_table(tools, "ruff")) if "ruff" in tools else None

    def _tools(self, folder: Path) -> dict[str, Any]:
        return _table(self._load(folder / "pyproject.toml"), "tool")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig")) if path.is_file() else {}
    except OSError as error:
        raise ProjectError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ProjectError(f"{path} is not valid TOML: {error}") from None


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _checked_config(table: object, path: Path) -> Config:
    if not isinstance(table, dict):
        raise ProjectError(f"{path}: tool.nnx-codemod must be a table")
    for key, value in table.items():
        if key not in _KEYS:
            known = ", ".join(_KEYS)
            raise ProjectError(f"{path}: unknown key {key!r} in [tool.nnx-codemod]; the keys are {known}")
        expected, is_valid = _KEYS[key]
        if not is_valid(value):
            raise ProjectError(f"{path}: {key} in [tool.nnx-codemod] must be {expected}, not {value!r}")
    fields = {key.replace("-", "_"): value for key, value in table.items()}
    return Config(path.parent, **{**fields, "exclude": tuple(table.get("exclude", ()))})


def _black_style(table: dict[str, Any]) -> Style:
    table = {key.replace("_", "-"): value for key, value in table.items()}
    follows_file = table.get("skip-string-normalization") or table.get("pyink-use-majority-quotes")
    return Style(_line_length(table) or 88, None if follows_file else '"')


def _ruff_style(table: dict[str, Any]) -> Style:
    """Many projects only lint with ruff, so its defaults count only where `format` is configured."""
    if "format" not in table:
        return Style(_line_length(table))
    return Style(
        _line_length(table) or 88, _QUOTES.get(str(_table(table, "format").get("quote-style", "double")))
    )


def _line_length(table: dict[str, Any]) -> int | None:
    value = str(table.get("line-length"))
    return int(value) if value.isdecimal() else None
