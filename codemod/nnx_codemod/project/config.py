"""Reads `[tool.nnx-codemod]`, and the settings of the project's formatter."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnx_codemod.project.layout import repository_top
from nnx_codemod.project.sources import ProjectError, Style

_QUOTES = {"double": '"', "single": "'", "preserve": None}
_EXPECTED = {
    "exclude": "a list of patterns",
    "line-length": "a positive integer",
    "quote-style": 'one of "double", "single" and "preserve"',
    "step-size": "a positive integer",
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
        self._documents: dict[Path, dict[str, Any]] = {}

    def config(self, folder: Path) -> Config:
        for parent in self._upwards(folder):
            table = self._tools(parent).get("nnx-codemod")
            if table is not None:
                return _checked_config(table, parent / "pyproject.toml")
        return Config(folder)

    def style(self, folder: Path) -> Style:
        style = next(filter(None, map(self._formatter_style, self._upwards(folder))), Style())
        config = self.config(folder)
        if config.line_length:
            style = dataclasses.replace(style, line_length=config.line_length)
        if config.quote_style:
            style = dataclasses.replace(style, quote=_QUOTES[config.quote_style])
        return style

    def _upwards(self, folder: Path) -> Iterator[Path]:
        for parent in (folder, *folder.parents):
            yield parent
            if parent == self._top:
                return

    def _formatter_style(self, folder: Path) -> Style | None:
        tools = self._tools(folder)
        if "pyink" in tools:
            return _black_style(_table(tools, "pyink"))
        if "black" in tools:
            return _black_style(_table(tools, "black"))
        for name in (".ruff.toml", "ruff.toml"):
            if settings := self._load(folder / name):
                return _ruff_style(settings)
        return _ruff_style(_table(tools, "ruff")) if "ruff" in tools else None

    def _tools(self, folder: Path) -> dict[str, Any]:
        return _table(self._load(folder / "pyproject.toml"), "tool")

    def _load(self, path: Path) -> dict[str, Any]:
        if path not in self._documents:
            self._documents[path] = _read_toml(path) if path.is_file() else {}
        return self._documents[path]


def _read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ProjectError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ProjectError(f"{path} is not valid TOML: {error}") from None


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _is_positive(value: object) -> bool:
    return type(value) is int and value > 0


def _checked_config(table: object, path: Path) -> Config:
    if not isinstance(table, dict):
        raise ProjectError(f"{path}: tool.nnx-codemod must be a table")
    for key, value in table.items():
        if key not in _EXPECTED:
            known = ", ".join(_EXPECTED)
            raise ProjectError(f"{path}: unknown key {key!r} in [tool.nnx-codemod]; the keys are {known}")
        if key == "exclude":
            is_valid = isinstance(value, list) and all(isinstance(pattern, str) for pattern in value)
        elif key == "quote-style":
            is_valid = isinstance(value, str) and value in _QUOTES
        else:
            is_valid = _is_positive(value)
        if not is_valid:
            raise ProjectError(f"{path}: {key} in [tool.nnx-codemod] must be {_EXPECTED[key]}, not {value!r}")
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
