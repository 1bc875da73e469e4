"""Each case of `cases.toml` prints the same as Linen after `callers` and `finish`, from the same random weights."""

import tomllib
from pathlib import Path

import pytest

CASES = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:(__main__|functional)")


@pytest.mark.parametrize("name", CASES)
def test_case(project, name):
    case = CASES[name]
    project.script(case["code"])
    is_plain = case["rung"] != "adapter"  # the adapter gives Linen's own keys
    expected = project.run(pin=is_plain)
    flows = project.migrate("", "callers")["flows"]
    assert {flow["rung"] for flow in flows} == {case["rung"]}, flows
    assert {reason["code"] for flow in flows for reason in flow["reasons"]} == {*case.get("reasons", ())}
    assert bool(project.migrate("finish")["ties"]) != is_plain
    text = project.read()
    assert project.run(pin=is_plain) == expected, text
    assert all(part in text for part in case.get("shows", ())), text
    assert not any(part in text for part in case.get("hides", ())), text
    assert not project.migrate("callers")["changed_files"] + project.migrate("finish")["changed_files"]
