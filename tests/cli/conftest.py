import json

import pytest
from click.testing import CliRunner

from nnx_codemod.cli import main


class Project:
    """A folder that is the current one, with the command run in this process."""

    def __init__(self, root):
        self.root = root

    def write(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def files(self, folder="."):
        top = self.root / folder
        paths = (
            path for path in top.rglob("*") if path.is_file() and not {".git", "__pycache__"} & {*path.parts}
        )
        return {path.relative_to(top).as_posix(): path.read_bytes() for path in paths}

    def run(self, *args, status=0, **kwargs):
        result = CliRunner().invoke(main, [*map(str, args)], **kwargs)
        assert result.exit_code == status, result.output
        return result

    def json(self, *args, status=0):
        return json.loads(self.run(*args, "--format", "json", status=status).stdout)

    def outcomes(self, *args, status=0):
        return {entry["name"]: entry["outcome"] for entry in self.json(*args, status=status)["classes"]}


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.delenv("NO_COLOR", raising=False)
    return Project(root)
