"""Whatever the bytes, a reader converts them or raises `CheckpointError`, and leaves nothing half-written."""

import io
import shutil
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import serialization
from flax.traverse_util import flatten_dict
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from nnx_runtime.checkpoint import CheckpointError
from tests.checkpoint import models as m

KINDS = ["msgpack", "npz", "safetensors"]
fractions = st.integers(0, 9999).map(lambda n: n / 10000)
edits = st.lists(
    st.tuples(
        fractions, st.integers(0, 2), st.binary(max_size=2) | st.sampled_from([b"0", b"9", b"/", b"a"])
    ),
    min_size=1,
    max_size=3,
)


def fuzz(examples):
    return lambda test: seed(0)(settings(max_examples=examples, deadline=None, database=None)(test))


@pytest.fixture(scope="module")
def samples():
    variables = m.variables_of(m.LinenNet)
    flat, npz = flatten_dict(variables, sep="/"), io.BytesIO()
    np.savez(npz, **flat)
    return dict(zip(KINDS, [serialization.to_bytes(variables), npz.getvalue(), safetensors.numpy.save(flat)]))


@pytest.fixture(scope="module")
def orbax_sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "orbax"
    variables = m.variables_of(m.LinenNet)
    variables["params"]["out"] = m.jax.device_put(variables["params"]["out"])
    ocp.PyTreeCheckpointer().save(path, {"params": variables["params"]})
    return path


def edited(data, changes):
    for where, length, new in changes:
        start = int(where * len(data))
        data = data[:start] + new + data[start + length :]
    return data


def converts(write, **options):
    with tempfile.TemporaryDirectory() as name:
        source, destination = Path(name, "source"), Path(name, "out")
        write(source)
        try:
            m.run(source, destination, **options)
        except CheckpointError as error:
            assert str(source) in str(error)
            assert list(Path(name).iterdir()) == [source]
            return False
        if options.get("to") != "linen":
            m.run(destination, Path(name, "back"), **options, to="linen")
        return True


@pytest.mark.parametrize("kind", KINDS)
@fuzz(25)
@given(where=fractions)
def test_a_truncated_file_is_refused(samples, kind, where):
    data = samples[kind]
    assert not converts(lambda path: path.write_bytes(data[: int(where * len(data))]))


@pytest.mark.parametrize("kind", KINDS)
@fuzz(80)
@given(changes=edits)
def test_damaged_files(samples, kind, changes):
    converts(lambda path: path.write_bytes(edited(samples[kind], changes)))


@fuzz(40)
@given(which=fractions, changes=edits)
def test_damaged_orbax_directories(orbax_sample, which, changes):
    def write(path):
        shutil.copytree(orbax_sample, path)
        # Data files have random names, and would make the run differ from the last.
        names = ["_METADATA", "_METADATA", "_sharding", "array_metadatas/process_0", "manifest.ocdbt"]
        file = path / names[int(which * len(names))]
        file.write_bytes(edited(file.read_bytes(), changes))

    converts(write, without=("batch_stats",))


keys = st.sampled_from(
    [
        "params",
        "batch_stats",
        "model",
        "optimizer",
        "opt_state",
        "step",
        "value",
        "mu",
        "0",
        "2",
        0,
        "ema",
        "",
    ]
)
VARIABLES = m.variables_of(m.LinenNet)
STATE = {"head": VARIABLES["params"]["out"]}
parts = st.sampled_from(
    [VARIABLES, VARIABLES["params"], VARIABLES["batch_stats"], STATE, 1, "a", None, {}, []]
)
trees = st.recursive(
    parts, lambda x: st.dictionaries(keys, x, max_size=4) | st.lists(x, max_size=2), max_leaves=6
)


@fuzz(120)
@given(tree=st.dictionaries(keys, trees, min_size=1, max_size=4), to=st.sampled_from(["nnx", "linen"]))
def test_any_arrangement_is_refused_or_goes_back_exactly(tree, to):
    data = serialization.msgpack_serialize(tree, in_place=True)
    with tempfile.TemporaryDirectory() as name:
        Path(name, "source").write_bytes(data)
        try:
            m.run(Path(name, "source"), Path(name, "out"), to=to)
        except CheckpointError:
            return
        if to == "nnx":
            m.run(Path(name, "out"), Path(name, "back"), to="linen")
            assert Path(name, "back").read_bytes() == data
