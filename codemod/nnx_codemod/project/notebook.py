"""A Jupyter notebook as one Python text, and back. Only the sources of changed cells are rewritten."""

from __future__ import annotations

import ast
import bisect
import codecs
import itertools
import json
import re
import warnings
from dataclasses import dataclass

from nnx_codemod.project.encoding import normalize_newlines, split_lines
from nnx_codemod.project.sources import SourceError

_CELL_MARKER = re.compile(r"^# nnx-codemod cell (\d+)\n", re.MULTILINE)
_MAGIC_MARKER = re.compile(r"([ \t]*)(.*?) *# nnx-codemod magic (\d+)")
_CELL_MAGIC = re.compile(r"\s*%%(\w+).*\n?")
_CELL_MAGICS_OVER_PYTHON = {"capture", "debug", "prun", "time", "timeit"}
_LINE_MAGIC = re.compile(
    r"\s*(?:[%!?]|[\w.,()\[\] ]+=\s*[%!]|[\w.*]+\?\??\s*$|(?:pip|conda|cd|ls|cat|mkdir|rm|cp|mv)\s)"
)
_LINE_MAGIC_OVER_PYTHON = re.compile(
    r"\s*((?:\w+\s*=\s*)?%(?:time|timeit|prun)(?:\s+-[nrpl]\s*\d+|\s+-[a-z]+)*\s+)(.+)"
)
_JSON_SPACE = re.compile(r"[ \t\r\n,:]*")


@dataclass(frozen=True)
class _Cell:
    index: int
    source: str
    #: The `%%` line, which must stay first. For a cell that is not Python, all of the source.
    header: str
    code: str


class NotebookFile:
    """The code cells, each after a marker comment, with IPython's own syntax masked."""

    def __init__(self, data: bytes):
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        try:
            self._json = data.removeprefix(self._bom).decode()
            sources = _code_sources(json.loads(self._json))
        except UnicodeDecodeError:
            raise SourceError("is not UTF-8, as a notebook must be") from None
        except (ValueError, RecursionError) as error:
            raise SourceError(f"is not valid JSON ({error})") from None
        except (AttributeError, KeyError, TypeError):
            raise SourceError("is not a notebook of format 4: its cells are missing or malformed") from None
        #: For each masked line: the text before the Python in it, or else the whole line.
        self._magics: list[tuple[str, bool]] = []
        self._cells = [self._read_cell(index, source) for index, source in sources.items()]
        parts = [f"# nnx-codemod cell {cell.index + 1}\n{cell.code}" for cell in self._cells]
        self._marker_lines = list(itertools.accumulate((part.count("\n") for part in parts), initial=1))[:-1]
        self.text = "".join(parts) or "\n"

    def locate(self, line: int) -> tuple[int, int]:
        """The cell (counting all kinds, from 1) and the line in it, for a line of `text`."""
        if not self._cells:
            return 1, 1
        position = max(bisect.bisect_right(self._marker_lines, line) - 1, 0)
        cell = self._cells[position]
        return cell.index + 1, max(line - self._marker_lines[position] + cell.header.count("\n"), 1)

    def encode(self, text: str) -> bytes:
        """The bytes of this notebook after its text became `text`."""
        preamble, *parts = _CELL_MARKER.split(text)
        if [int(number) - 1 for number in parts[::2]] != [cell.index for cell in self._cells]:
            raise SourceError("the rewrite crosses the boundary of a cell; convert this code as a script")
        codes = parts[1::2]
        if preamble.strip():
            first = next(position for position, cell in enumerate(self._cells) if cell.code)
            codes[first] = preamble + codes[first]
        result = self._json
        cell_spans = _members(result, _members(result, result.index("{"))["cells"][0])
        for cell, code in reversed(list(zip(self._cells, codes))):
            if code != cell.code:
                start, end = _members(result, cell_spans[cell.index][0])["source"]
                source = self._dump_like(result[start:end], self._write_cell(cell, code))
                result = result[:start] + source + result[end:]
        return self._bom + result.encode()

    def _read_cell(self, index: int, source: str) -> _Cell:
        code, header = normalize_newlines(source), ""
        if magic := _CELL_MAGIC.match(code):
            header = magic[0] if magic[1] in _CELL_MAGICS_OVER_PYTHON else code
        code = code[len(header) :]
        if code and not code.endswith("\n"):
            code += "\n"
        return _Cell(index, source, header, self._mask_magics(code))

    def _mask_magics(self, code: str) -> str:
        """Masks only lines that the parser stops at, so `%` in a string or an expression is safe."""
        lines = split_lines(code)
        while (number := _first_error("".join(lines))) and number <= len(lines):
            index = number - 1
            if not _LINE_MAGIC.match(lines[index]) or _MAGIC_MARKER.match(lines[index]):
                break
            indent = lines[index][: -len(lines[index].lstrip())]
            continued = True
            while continued and index < len(lines):
                continued = lines[index].endswith("\\\n")
                lines[index] = indent + self._mask_line(lines[index].removesuffix("\n"))
                index += 1
        return "".join(lines)

    def _mask_line(self, line: str) -> str:
        timed = _LINE_MAGIC_OVER_PYTHON.fullmatch(line)
        if timed and not _first_error(timed[2]):
            statement, entry = timed[2], (timed[1], True)
        else:
            statement, entry = "pass", (line, False)
        self._magics.append(entry)
        return f"{statement}  # nnx-codemod magic {len(self._magics) - 1}\n"

    def _write_cell(self, cell: _Cell, code: str) -> str:
        source = cell.header + "\n".join(self._unmask_line(cell, line) for line in code.split("\n"))
        if not cell.source.endswith("\n"):
            source = source.rstrip("\n")
        return source.replace("\n", "\r\n") if "\r\n" in cell.source else source

    def _unmask_line(self, cell: _Cell, line: str) -> str:
        masked = _MAGIC_MARKER.fullmatch(line)
        if not masked:
            return line
        indent, statement, number = masked.groups()
        magic, holds_python = self._magics[int(number)]
        if not holds_python:
            return magic
        if _first_error(statement):
            raise SourceError(
                f"cell {cell.index + 1}: the statement after `{magic.strip()}` no longer fits on one line; "
                "move it out of the magic"
            )
        return indent + magic + statement

    def _dump_like(self, old: str, source: str) -> str:
        """`source` as JSON in the layout of the value that it replaces."""
        ensure_ascii = self._json.isascii()
        if not old.startswith("["):
            return json.dumps(source, ensure_ascii=ensure_ascii)
        inside = old[1:-1]
        opening, closing = inside[: len(inside) - len(inside.lstrip())], inside[len(inside.rstrip()) :]
        lines = (json.dumps(line, ensure_ascii=ensure_ascii) for line in split_lines(source))
        return f"[{opening}{(',' + opening).join(lines)}{closing}]"


def _code_sources(notebook: dict) -> dict[int, str]:
    metadata = notebook.get("metadata") or {}
    language = (metadata.get("kernelspec") or {}).get("language") or "python"
    if not language.lower().startswith("python"):
        return {}
    cells = enumerate(notebook["cells"])
    return {index: "".join(cell["source"]) for index, cell in cells if cell["cell_type"] == "code"}


def _first_error(code: str) -> int | None:
    """The line of the first syntax error, if any."""
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except SyntaxError as error:
        return error.lineno or 1
    except (MemoryError, RecursionError, ValueError):
        return 1
    return None


def _members(document: str, start: int) -> dict[str | int, tuple[int, int]]:
    """Where each value of the JSON object or array at `start` lies. The document is known to be valid."""

    def skip_space(position: int) -> int:
        space = _JSON_SPACE.match(document, position)
        return space.end() if space else position

    decode = json.JSONDecoder().raw_decode
    spans: dict[str | int, tuple[int, int]] = {}
    position = skip_space(start + 1)
    while document[position] not in "]}":
        key: str | int = len(spans)
        if document[start] == "{":
            key, position = decode(document, position)
            position = skip_space(position)
        end = decode(document, position)[1]
        spans[key] = position, end
        position = skip_space(end)
    return spans
