"""`nnx-codemod verify` as users run it, on one host and on two."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from nnx_codemod.cli import main

PAIR = Path(__file__).resolve().with_name("pair")
COMMAND = [sys.executable, "-c", "from nnx_codemod.cli import main; main()"]
LINEN = """
class {name}(nn.Module):
    {field}
    def __call__(self, x):
        return {result}
"""
NNX = """
class {name}(nnx.Module):
    def __init__(self, size=0, *, rngs):
        self.size = size

    def __call__(self, x):
        return {result}
"""
# name: the Linen result, the NNX result
CLASSES = {
    "Crashes": ("x", "os._exit(9)"),
    "Fine": ("x * 2", "print('noise') or x + x"),
    "Hangs": ("x", "time.sleep(600)"),
    "Huge": ("x + self.param('w', nn.initializers.zeros, (10**6, 10**6)).sum()", "x"),
    "NoCase": ("x['picture']", "x['picture']"),
    "NotANumber": ("x * float('nan')", "x * float('nan')"),
    "Wrong": ("x", "-x"),
}


def git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=root, check=True, capture_output=True)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """One run against a git revision, in which each class meets another fate. The file is an unguarded script."""
    root = tmp_path_factory.mktemp("project")
    ending = "\nopen('trained', 'w')\n"
    linen = (
        LINEN.format(name=name, field="@nn.compact", result=result) for name, (result, _) in CLASSES.items()
    )
    (root / "nets.py").write_text("from flax import linen as nn\n" + "".join(linen) + ending)
    git(root, "init")
    git(root, "add", ".")
    git(root, "commit", "-m", "Linen")
    converted = (NNX.format(name=name, result=result) for name, (_, result) in CLASSES.items())
    (root / "nets.py").write_text("import os, time\nfrom flax import nnx\n" + "".join(converted) + ending)
    options = ["--against", "HEAD", "--mesh", "none", "--timeout", "8", "--format", "json"]
    result = CliRunner().invoke(main, ["verify", str(root), *options], catch_exceptions=False)
    return root, result.exit_code, {entry["name"]: entry for entry in json.loads(result.stdout)["classes"]}


def test_a_crash_or_a_hang_costs_one_class(troubled):
    _, status, classes = troubled
    assert status == 1
    assert (classes["Fine"]["status"], classes["Wrong"]["failure"]["check"]) == ("verified", "outputs")
    assert "ended with status 9" in classes["Crashes"]["failure"]["message"]
    assert "not finished after 8 s" in json.dumps(classes["Hangs"])


@pytest.mark.parametrize(
    ("name", "cause"), [("Huge", "--max-memory"), ("NoCase", "no case"), ("NotANumber", "NaN")]
)
def test_what_cannot_be_compared_is_unverified(troubled, name, cause):
    entry = troubled[2][name]
    assert entry["status"] == "unverified"
    assert cause in entry["reason"]


def test_the_script_is_not_run_and_nothing_is_left_behind(troubled):
    assert sorted(path.name for path in troubled[0].iterdir()) == [".git", "nets.py"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--against", "no-such-revision"], "neither a folder nor a revision"),
        (["--against", "HEAD", "--mesh", "data=2,data=4"], "distinct axes"),
        (["--against", "HEAD", "--coordinator", "127.0.0.1:1"], "Give all of"),
        (["--against", "."], "has no NNX class that is a Linen class"),
    ],
)
def test_bad_arguments(troubled, monkeypatch, options, message):
    monkeypatch.chdir(troubled[0])
    result = CliRunner().invoke(main, ["verify", ".", *options])
    assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_the_command_itself_does_not_import_jax():
    modules = (
        "cli.verify cli.record verify.gate verify.baseline verify.observed verify.render verify.record.launch"
    )
    imports = "".join(f"import nnx_codemod.{name}; " for name in modules.split())
    assert (
        subprocess.call([sys.executable, "-c", f"{imports}import sys; sys.exit('jax' in sys.modules)"]) == 0
    )


def test_two_hosts_on_loopback(tmp_path):
    for version in ("linen", "nnx"):
        text = (PAIR / version / "model.py").read_text()
        (tmp_path / version).mkdir()
        (tmp_path / version / "model.py").write_text(
            text[: text.index("class Mlp")] + text[text.index("class Sharded") : text.index("class Outer")]
        )
    with (tmp_path / "linen" / "model.py").open("a") as file:
        file.write("Sharded().init(jax.random.key(0), jnp.ones((3, 64)))\n")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--against", "linen", "--mesh", "data=2,model=2", "--format", "json", "--strict"]
    hosts = [
        subprocess.Popen(
            [
                *COMMAND,
                "verify",
                "nnx",
                *options,
                "--coordinator",
                address,
                "--num-processes=2",
                f"--process-id={i}",
            ],
            cwd=tmp_path,
            env={**os.environ, "JAX_COORDINATOR_BIND_ADDRESS": address},
            stdout=subprocess.PIPE,
        )
        for i in range(2)
    ]
    try:
        reports = [json.loads(host.communicate(timeout=240)[0]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], json.dumps(reports)
    assert reports[0] == reports[1]
    # Each host has two devices, so this mesh spans both.
    (run,) = reports[0]["classes"][0]["mesh_runs"]
    assert (run["mesh"], run["sharded_arrays"]) == ("data=2,model=2", 2)


def test_an_original_that_crashes_on_the_mesh_is_compared_without_it(tmp_path):
    on_mesh = "os._exit(6) if jax.sharding.get_abstract_mesh().axis_names else x"
    texts = {
        "linen": "import os, jax\nfrom flax import linen as nn\n"
        + LINEN.format(name="Net", field="", result=on_mesh),
        "nnx": "from flax import nnx\n" + NNX.format(name="Net", result="x"),
    }
    for version, text in texts.items():
        (tmp_path / version).mkdir()
        (tmp_path / version / "net.py").write_text(text)
    result = CliRunner().invoke(main, ["verify", str(tmp_path / "nnx"), "--against", str(tmp_path / "linen")])
    assert "Net: verified" in result.stdout, result.output
    assert "not run on the mesh: with the original there, the process ended with status 6" in result.stdout
