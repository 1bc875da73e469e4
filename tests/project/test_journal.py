"""Each kind of interruption, at every point of the write, leaves the project all old or all new."""

import errno
import itertools
import json
import os
import signal
import subprocess
import sys

import pytest

from nnx_codemod.cli.delivery import deliver, open_project
from nnx_codemod.cli.options import Delivery
from nnx_codemod.project.sources import ProjectError

OLD = {"a.py": b"old\n", "b.py": b"old\n", "pkg/c.py": b"old\n"}
NEW = dict.fromkeys(OLD, b"new\n")
SYSTEM_CALLS = ("link", "fsync", "replace", "unlink", "mkdir", "chmod", "rmdir")

# Kills a fork at the nth system call, in the nth folder. JAX may be loaded in pytest's process, where forking is unsafe.
KILLER = """
import os, signal, sys
from pathlib import Path
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.journal import Journal

def counted(function):
    def call(*args, **kwargs):
        global left
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)
    return call

for left, root in enumerate(map(Path, sys.argv[2:])):
    sources = DiskSources(root)
    changes = sources.changes(dict.fromkeys(sources.paths, "new\\n"))
    if not os.fork():
        for name in sys.argv[1].split():
            setattr(os, name, counted(getattr(os, name)))
        Journal(root).write(changes)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def snapshot(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


def convert(root, meanwhile=lambda: None):
    sources = open_project([root], Delivery())
    texts = {path: sources.text(path).replace("old", "new") for path in sources.paths}
    meanwhile()
    deliver(sources, texts, Delivery())


def projects(tree, number):
    top = tree({f"{index}/{name}": content for index in range(number) for name, content in OLD.items()})
    return [top / str(index) for index in range(number)]


def kill_while_writing(roots, calls):
    command = [sys.executable, "-c", KILLER, " ".join(calls), *roots]
    return [int(status) for status in subprocess.check_output(command).split()]


def before_call(patch, names, number, action):
    calls = itertools.count()

    def intercept(function):
        def call(*args, **kwargs):
            if next(calls) == number:
                action()
            return function(*args, **kwargs)

        return call

    for name in names:
        patch.setattr(os, name, intercept(getattr(os, name)))


def test_modes_and_links_are_kept_and_nothing_is_left_behind(tree):
    root = tree(OLD)
    (root / "a.py").chmod(0o751)
    (root / "link.py").symlink_to("b.py")
    convert(root)
    assert snapshot(root) == {**NEW, "link.py": b"new\n"}
    assert (root / "a.py").stat().st_mode & 0o777 == 0o751
    assert (root / "link.py").is_symlink()
    assert not (root / ".nnx-codemod").exists()


def test_a_read_only_file_stops_the_whole_run(tree):
    root = tree(OLD)
    (root / "b.py").chmod(0o444)
    with pytest.raises(ProjectError, match="b.py is read-only"):
        convert(root)
    assert snapshot(root) == OLD


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr
)
def test_a_full_disk_or_ctrl_c_rolls_back(tree, monkeypatch, error, has_hard_links):
    def fail(error=error):
        raise error

    if not has_hard_links:
        monkeypatch.setattr(os, "link", lambda *args: fail(PermissionError()))
    failures = 0
    for number, root in enumerate(projects(tree, 18)):
        with monkeypatch.context() as patch:
            before_call(patch, ["fsync", "replace"], number, fail)
            try:
                convert(root)
                expected = NEW
            except (ProjectError, KeyboardInterrupt) as raised:
                assert raised is error or "No space left" in str(raised)
                expected, failures = OLD, failures + 1
        assert snapshot(root) == expected
    assert failures >= 8 and expected == NEW


def test_after_a_kill_the_next_run_rolls_back(tree):
    roots = projects(tree, 45)
    statuses = kill_while_writing(roots, SYSTEM_CALLS)
    assert statuses[0] == -signal.SIGKILL and statuses[-1] == 0
    halves = [root for root in roots if len({(root / name).read_bytes() for name in OLD}) > 1]
    assert halves
    with pytest.raises(ProjectError, match="interrupted"):
        open_project([halves[0]], Delivery(diff=True))
    for root in roots:
        open_project([root], Delivery())
        assert snapshot(root) in ([OLD] if root in halves else [OLD, NEW])


def test_an_edit_after_a_kill_is_kept_and_so_is_the_original(tree):
    roots = projects(tree, 4)
    kill_while_writing(roots, ["replace"])
    root = roots[-1]
    assert [(root / name).read_bytes() for name in OLD] == [b"new\n", b"new\n", b"old\n"]
    (root / "a.py").write_text("mine\n")
    with pytest.raises(ProjectError, match="a.py was edited.*0.original"):
        open_project([root], Delivery())
    assert [(root / name).read_bytes() for name in OLD] == [b"mine\n", b"old\n", b"old\n"]
    (root / "a.py").write_bytes((root / ".nnx-codemod/journal/0.original").read_bytes())
    convert(root)
    assert snapshot(root) == NEW


@pytest.mark.parametrize("name", ["b.py", "only_read.py"])
def test_a_file_edited_during_the_analysis_stops_the_run(tree, name):
    root = tree({**OLD, "only_read.py": b""})
    with pytest.raises(ProjectError, match=f"{name} was edited during the run"):
        convert(root, meanwhile=lambda: (root / name).write_text("mine\n"))
    assert snapshot(root) == {**OLD, "only_read.py": b"", name: b"mine\n"}


def test_a_file_edited_during_the_write_rolls_the_others_back(tree, monkeypatch):
    root = tree(OLD)
    before_call(monkeypatch, ["replace"], 1, lambda: (root / "pkg/c.py").write_text("mine\n"))
    with pytest.raises(ProjectError, match="c.py was edited during the run"):
        convert(root)
    assert snapshot(root) == {**OLD, "pkg/c.py": b"mine\n"}


@pytest.mark.parametrize(
    "manifest, message",
    [
        ({"version": 2}, "another version"),
        ({"version": 1}, "damaged"),
        ({"version": 1, "files": [{"path": "../a.py", "before": "", "after": ""}]}, "damaged"),
    ],
)
def test_a_journal_that_is_not_understood_is_not_applied(tree, manifest, message):
    root = tree({".nnx-codemod/journal/manifest.json": json.dumps(manifest)})
    with pytest.raises(ProjectError, match=message):
        open_project([root], Delivery())
