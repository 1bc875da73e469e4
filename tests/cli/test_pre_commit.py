"""The hooks of `.pre-commit-hooks.yaml`, run by pre-commit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.cli.sources import BLOCK, FILES

MANIFEST = Path(__file__).parents[2] / ".pre-commit-hooks.yaml"


def commit_all(folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def test_check_suggests_and_fails_until_the_other_hook_has_applied_it(project, tmp_path):
    hooks = tmp_path / "hooks"
    hooks.mkdir()
    shutil.copy(MANIFEST, hooks)
    # `system` uses the installed tool, which spares the test an installation of JAX.
    chosen = [{"id": name, "language": "system"} for name in ("nnx-codemod-check", "nnx-codemod")]
    config = {"repos": [{"repo": str(hooks), "rev": commit_all(hooks), "hooks": chosen}]}
    skipped = BLOCK.replace("class Block(nn.Module):", "class Old(nn.Module):  # nnx-codemod: skip")
    project.write({**FILES, "old.py": skipped, ".pre-commit-config.yaml": json.dumps(config)})
    commit_all(project.root)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "PRE_COMMIT_HOME": str(tmp_path / "cache")}

    def run(hook):
        command = [
            sys.executable,
            "-m",
            "pre_commit",
            "run",
            hook,
            "--files",
            "block.py",
            "old.py",
            "train.py",
        ]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    before = project.files()
    check = run("nnx-codemod-check")
    assert check.returncode == 1 and "+class Block(nnx.Module):" in check.stdout
    assert project.files() == before

    assert "files were modified by this hook" in run("nnx-codemod").stdout
    after = project.files()
    assert b"class Block(nnx.Module)" in after["block.py"]
    assert b"class Net(nn.Module)" in after["net.py"] and b"NNXToLinen(Block" in after["net.py"]
    assert run("nnx-codemod-check").returncode == 0
