"""Between a Python file's bytes and the plain text that the compiler works on."""

from __future__ import annotations

import codecs
import io
import re
import tokenize
from collections import Counter

from nnx_codemod.project.sources import SourceError

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_WIDE_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def split_lines(text: str) -> list[str]:
    """Lines with their endings, split where Python splits them: `str.splitlines` also splits at form feeds."""
    return _LINE.findall(text)


def normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def searchable(data: bytes) -> bytes:
    """`data` in a form where a search for ASCII words and line starts works, whatever the encoding."""
    if wide := _wide_encoding(data):
        data = data.decode(wide, "replace").encode()
    elif b"\0" in data:
        data = data.replace(b"\0", b"")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.removeprefix(codecs.BOM_UTF8)


class ScriptFile:
    """A `.py` file, which remembers its encoding, byte-order mark and newlines."""

    def __init__(self, data: bytes):
        self._encoding = _encoding_of(data)
        try:
            self._decoded = data.decode(self._encoding)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise SourceError(
                f"line {line} is not valid {error.encoding}; "
                "save the file as UTF-8, or declare its encoding in a `# coding:` line"
            ) from None
        except (LookupError, UnicodeError):
            raise SourceError(
                f"declares {self._encoding}, which is not an encoding for source text"
            ) from None
        text = normalize_newlines(self._decoded)
        self.text = text if text.endswith("\n") else text + "\n"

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
        import difflib

        endings = [line[len(line.rstrip("\r\n")) :] for line in split_lines(self._decoded)]
        counts = Counter(filter(None, endings))
        usual = counts.most_common(1)[0][0]
        if len(counts) == 1:
            return text.replace("\n", usual)
        old, new = self.text.split("\n")[:-1], text.split("\n")[:-1]
        kept = {
            block.b + offset: endings[block.a + offset]
            for block in difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
            for offset in range(block.size)
        }
        return "".join(line + (kept.get(index) or usual) for index, line in enumerate(new))


def _wide_encoding(data: bytes) -> str | None:
    return next((name for bom, name in _WIDE_BOMS.items() if data.startswith(bom)), None)


def _encoding_of(data: bytes) -> str:
    if wide := _wide_encoding(data):
        raise SourceError(f"is saved as {wide.upper()}, which Python cannot run; save it as UTF-8")
    if b"\0" in data:
        raise SourceError("contains null bytes, so it is binary or UTF-16; save it as UTF-8")
    head = data[:4096].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    bom = codecs.BOM_UTF8 if head.startswith(codecs.BOM_UTF8) else b""
    # Only the declaration is wanted here. Invalid bytes get a better message when the whole is decoded.
    ascii_head = head.decode("ascii", "ignore").encode()
    try:
        return tokenize.detect_encoding(io.BytesIO(bom + ascii_head).readline)[0]
    except SyntaxError as error:
        raise SourceError(f"has a bad `# coding:` line ({error.msg})") from None
