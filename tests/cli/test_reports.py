"""The report formats, on a fixed conversion whose messages are full of markup."""

import base64
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import jsonschema
import pytest

from nnx_codemod.project.encoding import split_lines
from nnx_codemod.project.outcomes import ClassId, ClassReport, Conversion, FileError, Outcome, Reason
from nnx_codemod.report.codes import CODES

MESSAGE = "`a|b` <img> [x](y) @someone {0} 100%\n::error::x\x1b[2J"
BEFORE = {
    "my, módel.py": b"\xef\xbb\xbfold\r\nkept ```\r\nold",
    "pkg/latin.py": b"# coding: latin-1\n# \xe9\nold\n",
    'pkg/"quoted".py': b"kept\n\x0c\nold\n",
}
AFTER = {name: content.replace(b"old", b"new") for name, content in BEFORE.items()}


def fixed_conversion(sources, options):
    model, latin = sources.root / "my, módel.py", sources.root / "pkg/latin.py"
    fallback, skipped = Reason(latin, 3, "internal-error", MESSAGE), Reason(
        latin, 1, "skipped", "it is marked"
    )
    classes = [
        ClassReport(ClassId(latin, "make.Odd"), 2, 3, Outcome.WRAPPED, (fallback,)),
        ClassReport(
            ClassId(model, "Net"), 1, 3, Outcome.NATIVE, new_arguments=(("in_features", "x.shape[-1]"),)
        ),
        ClassReport(ClassId(latin, "Old"), 1, 1, Outcome.SKIPPED, (skipped,)),
    ]
    texts = {
        path: sources.text(path).replace("old", "new") for path in sources.paths if path.name != "broken.py"
    }
    errors = [FileError(path, "line 1: syntax error") for path in sources.paths if path.name == "broken.py"]
    return Conversion(texts, classes, errors)


@pytest.fixture(autouse=True)
def fixed(project, monkeypatch):
    monkeypatch.setattr("nnx_codemod.cli.compile.convert", fixed_conversion)
    project.write(BEFORE)


def test_text_gives_each_outcome_and_for_a_fallback_the_line_reason_and_remedy(project):
    lines = project.run(".").stdout.splitlines()
    assert lines[0] == "native   Net  my, módel.py:1  (new arguments: in_features)"
    assert lines[4] == "    pkg/latin.py:3: internal-error: " + ascii(MESSAGE)[1:-1]
    assert lines[5] == f"      remedy: {CODES['internal-error'].remedy}"
    assert "3 Linen classes: 1 native, 1 wrapped, 1 skipped. 3 files changed." in lines
    assert project.files() == AFTER


def test_no_color_turns_colour_off(project):
    assert "\x1b[32m" in project.run(".", "--check", status=1, color=True).stdout
    assert "\x1b" not in project.run(".", "--check", status=1, color=True, env={"NO_COLOR": "1"}).stdout


def test_git_applies_the_diff(project):
    diff = project.run(project.root, "--diff").stdout_bytes
    assert project.files() == BEFORE
    assert project.json(".", "--diff")["diff"].encode("utf-8", "surrogateescape") == diff
    subprocess.run(
        ["git", "-c", "core.autocrlf=false", "apply", "--whitespace=nowarn"], input=diff, check=True
    )
    assert project.files() == AFTER


def test_json(project):
    project.write({"broken.py": ""})
    report = project.json(".", "--check", status=2)
    assert report["classes"][2] == {
        "name": "Odd",
        "qualname": "make.Odd",
        "path": "pkg/latin.py",
        "line": 2,
        "outcome": "wrapped",
        "reasons": [
            {
                "code": "internal-error",
                "path": "pkg/latin.py",
                "line": 3,
                "message": MESSAGE,
                "remedy": CODES["internal-error"].remedy,
            }
        ],
        "notes": [],
        "new_arguments": {},
        "uses_eval_shape": False,
    }
    assert report["errors"] == [{"path": "broken.py", "message": "line 1: syntax error"}]
    assert (set(report["changed_files"]), report["written"]) == (set(BEFORE), False)


def test_markdown_describes_the_change_and_keeps_messages_as_text(project):
    text = project.run(".", "--diff", "--format", "markdown").stdout
    assert text.startswith("# Convert 1 class from Linen to NNX\n")
    assert "| `Net` | `in_features` | `x.shape[-1]` |" in text
    assert r"`a\|b` \<img\> \[x\](y) @&#8288;someone {0} 100%\\n::error::x" in text
    assert "\n````diff\n" in text


def test_github_annotations_are_escaped_and_relative_to_the_repository(project):
    project.write({"pyproject.toml": "", "../.git/HEAD": ""})
    warning, notice, _summary = project.run(
        ".", "--check", "--format", "github", status=1
    ).stdout.splitlines()
    assert warning.startswith(
        "::warning file=project/my%2C módel.py,line=1,title=nnx-codemod convertible::Net can"
    )
    assert notice.startswith("::notice file=project/pkg/latin.py,line=3,") and "100%25%0A::error::x" in notice


def sarif(project, status):
    return json.loads(project.run(".", "--check", "--format", "sarif", status=status).stdout)


def apply_replacements(content, replacements):
    if "byteOffset" in replacements[0]["deletedRegion"]:
        assert replacements[0]["deletedRegion"] == {"byteOffset": 0, "byteLength": len(content)}
        return base64.b64decode(replacements[0]["insertedContent"]["binary"])
    text = content.decode("utf-8-sig")
    lines = split_lines(text)
    for replacement in reversed(replacements):
        region = replacement["deletedRegion"]
        start, end = (
            len("".join(lines[: region[f"{side}Line"] - 1])) + region[f"{side}Column"] - 1
            for side in ("start", "end")
        )
        text = text[:start] + replacement["insertedContent"]["text"] + text[end:]
    return text.encode("utf-8-sig" if content.startswith(b"\xef\xbb\xbf") else "utf-8")


def test_the_sarif_fix_gives_the_converted_files(project):
    log = sarif(project, status=1)
    (run,) = log["runs"]
    assert log["version"] == "2.1.0"
    assert [(result["ruleId"], result["level"]) for result in run["results"]] == [
        ("convertible", "warning"),
        ("internal-error", "note"),
    ]
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["convertible", "internal-error"]
    assert r"\[x\](y) @someone {{0}}" in run["results"][1]["message"]["text"]
    (fix,) = run["results"][0]["fixes"]
    edits = {
        unquote(edit["artifactLocation"]["uri"]): edit["replacements"] for edit in fix["artifactChanges"]
    }
    assert {
        name: apply_replacements(BEFORE[name], replacements) for name, replacements in edits.items()
    } == AFTER


@pytest.mark.skipif(
    "SARIF_SCHEMA" not in os.environ, reason="set SARIF_SCHEMA to a copy of sarif-schema-2.1.0.json"
)
def test_sarif_is_valid_against_the_official_schema(project):
    project.write({"broken.py": ""})
    schema = json.loads(Path(os.environ["SARIF_SCHEMA"]).read_bytes())
    jsonschema.validate(sarif(project, status=2), schema, format_checker=jsonschema.FormatChecker())


def test_out_writes_a_copy_and_overwrites_nothing(project):
    project.write({"data.json": "{}"})
    for _ in range(2):
        project.run(".", "--out", "../copy")
    assert project.files("../copy") == {**AFTER, "data.json": b"{}"}
    project.write({"../copy/data.json": "mine"})
    assert "data.json exists" in project.run(".", "--out", "../copy", status=2).stderr
    assert "would be overwritten" in project.run(".", "--out", ".", status=2).stderr
    assert project.files() == {**BEFORE, "data.json": b"{}"}


@pytest.mark.parametrize(
    "error, status, message", [(ValueError, 2, "a bug"), (KeyboardInterrupt, 130, "Interrupted")]
)
def test_no_failure_exits_like_a_finding(project, monkeypatch, error, status, message):
    def fail(sources, options):
        raise error

    monkeypatch.setattr("nnx_codemod.cli.compile.convert", fail)
    assert message in project.run(".", "--check", status=status).stderr


@pytest.mark.parametrize("destination", [[], ["--out", "copy"]])
def test_nothing_is_written_if_verification_fails(project, monkeypatch, destination):
    failure = SimpleNamespace(failed=True, text=lambda: "Net differs")
    monkeypatch.setattr(
        "nnx_codemod.cli.run._compile_verified",
        lambda sources, options, _: (fixed_conversion(sources, options), failure),
    )
    text = project.run(".", "--verify", *destination, status=1).stdout
    assert "Net differs" in text and "nothing was written" in text
    assert project.files() == BEFORE
