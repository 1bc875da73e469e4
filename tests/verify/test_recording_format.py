"""The reader takes what the writer wrote, and answers anything else with a `RecordingError`."""

import json
from dataclasses import asdict, replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nnx_codemod.project.outcomes import ClassId
from nnx_codemod.verify import observed
from nnx_codemod.verify.cases import KINDS, Case, RecordingError, load_cases, merge, write_recording


def array(*shape, dtype="float32", bounds=None):
    return {"kind": "array", "shape": list(shape), "dtype": dtype, "range": bounds}


def ref(name, module=None, file=None):
    return {"kind": "ref", "file": file, "module": module, "name": name}


CASE = Case(
    file="src/pkg/net.py",
    name="Net",
    fields={
        "activation": ref("relu", "jax.nn"),
        "block": {
            "kind": "partial",
            "function": ref("Block", file="src/pkg/net.py"),
            "args": [],
            "keywords": {},
        },
        "sizes": {"kind": "tuple", "items": [1, 2.5, None]},
        "config": {
            "kind": "object",
            "class": ref("Config", file="src/pkg/net.py"),
            "state": {"kind": "array"},
        },
    },
    method="__call__",
    parameters=["x"],
    args=[array(2, 3)],
    kwargs={"tokens": array(2, dtype="int32", bounds=[1, 4]), "train": True},
    import_paths=[".", "src"],
)
QUICK = settings(
    max_examples=250,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
WORDS = st.sampled_from([*KINDS, "kind", "items", "..", "/etc", "", "a\0"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / ".nnx-codemod" / "recording.json"
    write_recording(path, [CASE])
    return path


def read_and_use(path):
    root = path.parent.parent
    try:
        cases = load_cases(root)
    except RecordingError as error:
        assert str(path) in str(error)
        return
    for case in merge(cases * 2):
        assert case.name in case.describe()
        assert (root / case.file).resolve().is_relative_to(root)
    assert len(observed.load(root)) == len({(case.file, case.name) for case in cases})


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@QUICK
@given(st.data())
def test_any_changed_value_is_read_or_refused(path, data):
    content = {"format": 1, "cases": [asdict(CASE)]}
    owner, key = data.draw(st.sampled_from(list(slots(content))))
    if data.draw(st.integers(0, 5)):
        owner[key] = data.draw(JSON)
    else:
        del owner[key]
    path.write_text(json.dumps(content))
    read_and_use(path)


@QUICK
@given(st.integers(0, 900), st.integers(0, 30), st.binary(max_size=4))
def test_any_changed_bytes_are_read_or_refused(path, start, length, inserted):
    content = json.dumps({"format": 1, "cases": [asdict(CASE)]}).encode()
    path.write_bytes(content[:start] + inserted + content[start + length :])
    read_and_use(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 2, "cases": []}', "it has format 2"),
        ("[" * 100_000, "recursion"),
        (json.dumps({"format": 1, "cases": [asdict(replace(CASE, file="../outside.py"))]}), "invalid 'file'"),
    ],
    ids=["newer", "deep", "outside"],
)
def test_the_error_gives_the_cause(path, content, cause):
    path.write_text(content)
    with pytest.raises(RecordingError, match=cause):
        load_cases(path.parent.parent)


def test_a_recording_is_found_from_a_folder_below_it(path):
    assert load_cases(path.parent.parent) == [CASE]
    (case,) = load_cases(path.parent.parent / "src")
    assert (case.file, case.fields["block"]["function"]["file"]) == ("pkg/net.py", "pkg/net.py")


def test_ranges_widen():
    other = replace(CASE, kwargs={**CASE.kwargs, "tokens": array(2, dtype="int32", bounds=[0, 2])})
    (merged,) = merge([CASE, other])
    assert merged.kwargs["tokens"]["range"] == [0, 4]


def test_the_compiler_learns_the_callables_of_all_cases(path):
    root = path.parent.parent
    write_recording(
        path, [CASE, replace(CASE, args=[array(2, 3, 4)], fields={"activation": ref("tanh", "jax.nn")})]
    )
    seen = observed.load(root)[ClassId(root / CASE.file, "Net")]
    assert seen.callables == {"activation": {"jax.nn.relu", "jax.nn.tanh"}, "block": {"pkg.net.Block"}}
    path.unlink()
    assert observed.load(root) == {}
