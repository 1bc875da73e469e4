"""Writes a set of files so that all change or none does, even if the process is killed.

The originals and a manifest go to `.nnx-codemod/journal/` first. Deleting the manifest is the commit:
a run that finds one puts the originals back.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from nnx_codemod.project.disk import Change
from nnx_codemod.project.layout import STATE_FOLDER
from nnx_codemod.project.sources import ProjectError

_VERSION = 1


class Journal:
    def __init__(self, root: Path):
        self._root = root
        self.folder = root / STATE_FOLDER / "journal"
        self._manifest = self.folder / "manifest.json"

    @property
    def is_pending(self) -> bool:
        """Whether a run was killed while it wrote, or is writing now."""
        return self._manifest.exists()

    def write(self, changes: Sequence[Change]) -> None:
        """Raises `ProjectError`, with every file as it was, if any cannot be written."""
        with self._locked():
            if self.is_pending:
                raise ProjectError(f"another run was interrupted in {self._root}; run again to roll it back")
            current = self.folder
            try:
                for change in changes:
                    current = change.path
                    _check_replaceable(change)
                current = self.folder
                self._begin(changes)
                for change in changes:
                    current = change.path
                    _write_beside(change.path, change.after)
                for change in changes:
                    current = change.path
                    _check_replaceable(change)
                    os.replace(_temporary(change.path), change.path)
                for folder in {change.path.parent for change in changes}:
                    _sync_folder(folder)
                self._manifest.unlink()
            except BaseException as error:
                self._roll_back()
                if isinstance(error, OSError):
                    raise ProjectError(
                        f"{current} cannot be written: {error.strerror}. Nothing was changed."
                    ) from None
                raise
            self._clear()

    def recover(self) -> list[Path]:
        """Undoes an interrupted run, and returns the files that were put back."""
        if not self.folder.exists():
            return []
        with self._locked():
            return self._roll_back()

    def _begin(self, changes: Sequence[Change]) -> None:
        self._clear()
        self.folder.mkdir(parents=True)
        entries = []
        for index, change in enumerate(changes):
            backup = self._backup(index)
            try:
                # A second name takes no space, so the way back is open on a full disk too.
                os.link(change.path, backup)
            except OSError:
                _write_synced(backup, change.before)
                shutil.copymode(change.path, backup)
            path = change.path.relative_to(self._root).as_posix()
            entries.append({"path": path, "before": _digest(change.before), "after": _digest(change.after)})
        _write_synced(
            _temporary(self._manifest), json.dumps({"version": _VERSION, "files": entries}).encode()
        )
        os.replace(_temporary(self._manifest), self._manifest)
        _sync_folder(self.folder)

    def _roll_back(self) -> list[Path]:
        restored, problems = [], []
        for index, (path, before, after) in enumerate(self._entries()):
            backup = self._backup(index)
            try:
                # While its new text still lies beside it, the file itself has not been touched.
                is_untouched = _temporary(path).exists()
                _temporary(path).unlink(missing_ok=True)
                now = _digest(path.read_bytes()) if path.exists() else None
                if now == after:
                    _restore(backup, path)
                    restored.append(path)
                elif now != before and backup.exists() and not is_untouched and not _same_file(backup, path):
                    problems.append(f"{path} was edited after it was converted; its original is {backup}")
                else:
                    backup.unlink(missing_ok=True)
            except OSError as error:
                problems.append(f"{path} cannot be restored ({error.strerror}); its original is {backup}")
        if problems:
            advice = f"Copy each original back and run again, or delete {self.folder} to keep the files as they are."
            raise ProjectError(
                "\n".join(["an interrupted run was only partly rolled back:", *problems, advice])
            )
        if self.is_pending:
            self._manifest.unlink()
        self._clear()
        return restored

    def _entries(self) -> list[tuple[Path, str, str]]:
        if not self.is_pending:
            return []
        try:
            manifest = json.loads(self._manifest.read_bytes())
            if manifest["version"] != _VERSION:
                raise ProjectError(
                    f"{self._manifest} is from another version of nnx-codemod; run that one again"
                )
            entries = [
                (self._root / file["path"], file["before"], file["after"]) for file in manifest["files"]
            ]
            if all(path.resolve().is_relative_to(self._root) for path, _, _ in entries):
                return entries
        except (OSError, ValueError, KeyError, TypeError):
            pass
        raise ProjectError(
            f"{self._manifest} is damaged; check the project's files, then delete {self.folder}"
        )

    def _backup(self, index: int) -> Path:
        return self.folder / f"{index}.original"

    def _clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.parent.rmdir()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps one run from rolling back another that is still writing. The lock dies with its process."""
        if not self.folder.resolve().is_relative_to(self._root):
            raise ProjectError(f"{self.folder} is a link out of the project; make it a plain folder")
        if sys.platform == "win32":
            yield
            return
        import fcntl

        descriptor = os.open(self._root, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _check_replaceable(change: Change) -> None:
    if change.path.read_bytes() != change.before:
        raise ProjectError(f"{change.path} was edited during the run. Nothing was changed; run again.")
    # A rename would succeed, but the user made the file read-only for a reason.
    if not change.path.stat().st_mode & 0o222 or not os.access(change.path, os.W_OK):
        raise ProjectError(f"{change.path} is read-only. Nothing was changed.")


def _temporary(path: Path) -> Path:
    """Of a fixed length, so that it fits wherever the file's own name does."""
    return path.with_name(f".nnx-codemod-{_digest(os.fsencode(path.name))[:16]}.tmp")


def _write_beside(path: Path, data: bytes) -> None:
    status, temporary = path.stat(), _temporary(path)
    _write_synced(temporary, data)
    if sys.platform != "win32":
        with contextlib.suppress(PermissionError):
            os.chown(temporary, status.st_uid, status.st_gid)
    temporary.chmod(stat.S_IMODE(status.st_mode))


def _restore(backup: Path, path: Path) -> None:
    try:
        os.replace(backup, path)
    except OSError:  # the journal is on another file system
        _write_beside(path, backup.read_bytes())
        os.replace(_temporary(path), path)
        backup.unlink()


def _same_file(first: Path, second: Path) -> bool:
    return second.exists() and first.samefile(second)


def _write_synced(path: Path, data: bytes) -> None:
    path.unlink(missing_ok=True)
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
