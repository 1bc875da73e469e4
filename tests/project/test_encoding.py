import codecs

import pytest

from nnx_codemod.project.encoding import ScriptFile, searchable
from nnx_codemod.project.sources import SourceError
from nnx_codemod.project.syntax import parse

OLD = "# café\nx = 1\n\x0c\ny = '\u2028'\nz = 3\n"
NEW = "# café\nx = 1\nw = 0\n\x0c\ny = '\u2028'\nz = 4\n"
FORMS = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "crlf, bom, no final newline": lambda text: text[:-1].replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_compiler_sees_plain_text_and_the_file_keeps_its_form(form):
    file = ScriptFile(form(OLD))
    assert file.text == OLD
    assert file.encode(NEW) == form(NEW)


def test_a_declared_encoding_is_kept():
    file = ScriptFile(b"# caf\xe9 -*- coding: latin-1 -*-\nx = 1\n")
    assert file.text.startswith("# café")
    assert file.encode(file.text + "y = 'é'\n").endswith(b"x = 1\ny = '\xe9'\n")
    with pytest.raises(SourceError, match="cannot hold"):
        file.encode(file.text + "y = '→'\n")


def test_with_mixed_newlines_unchanged_lines_keep_theirs():
    assert ScriptFile(b"a\r\nb\nc\r\nd\r\n").encode("new\na\nb\nC\nd\n") == b"new\r\na\r\nb\nC\r\nd\r\n"


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"x = 1\n# caf\xe9\n", "line 2 is not valid utf-8"),
        ("x = 1\n".encode("utf-16"), "save the file as UTF-8"),
        ("x = 1\n".encode("utf-16-le"), "null bytes"),
        (b"# coding: klingon\n", "unknown encoding: klingon"),
        (b"# coding: hex\n", "not a text encoding"),
    ],
)
def test_undecodable_files_are_refused_with_the_cause(data, cause):
    with pytest.raises(SourceError, match=cause):
        parse(ScriptFile(data).text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_search_finds_linen_in_any_encoding(encoding):
    assert searchable("import flax\r\n".encode(encoding)) == b"import flax\n"
