"""The subprocess in which the user's code runs. It is replaced when it crashes or hangs."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from nnx_codemod.verify.results import VerificationError
from nnx_codemod.verify.settings import Settings, Tree

#: Importing JAX and finding the other hosts do not count against a class's time.
START_SECONDS = 600


class JobLost(Exception):
    """The worker died or ran out of time."""

    def __init__(self, message: str, in_converted_code: bool = False, *, crashed: bool = False) -> None:
        super().__init__(message)
        self.crashed = crashed
        self.in_converted_code = in_converted_code


class Session:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.settings = settings
        self.scratch = scratch
        self._log = scratch / "worker.log"
        self._process: subprocess.Popen[str] | None = None
        self._lines: queue.Queue[str | None] = queue.Queue()
        self._trees: dict[str, Any] = {}
        self._trees_sent = False
        self._was_started = False

    def use(self, original: Tree, converted: Tree, watched: Iterable[str]) -> None:
        """Set the two versions of the project for the jobs that follow."""
        self._trees = {
            "original": asdict(original),
            "converted": asdict(converted),
            "watched": sorted(watched),
        }
        self._trees_sent = False

    def run(self, job: str, **arguments: Any) -> Any:
        if self._process is None:
            self._start()
        if not self._trees_sent:
            self._ask("use", self._trees, START_SECONDS)
            self._trees_sent = True
        return self._ask(job, arguments, self.settings.timeout)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            assert process.stdin is not None
            # Hosts wait for each other on their way out, and one that is killed takes the others down.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(60 if self.settings.hosts else 0)
            process.kill()
            process.wait()

    def _start(self) -> None:
        if self._was_started and self.settings.hosts:
            raise JobLost("not run, because the hosts cannot reconnect after an earlier class was stopped")
        self._was_started, self._trees_sent = True, False
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nnx_codemod.verify.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self._trees["converted"]["root"],
                # Equal hashes give sets one order on every host.
                env={"PYTHONHASHSEED": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ},
            )
        self._lines = queue.Queue()
        threading.Thread(target=_forward, args=(self._process.stdout, self._lines), daemon=True).start()
        hosts = self.settings.hosts and asdict(self.settings.hosts)
        start = {"mesh": self.settings.mesh, "max_memory": self.settings.max_memory, "hosts": hosts}
        try:
            self._ask("start", {**start, "cache": self.scratch / "compiled"}, START_SECONDS)
        except JobLost as error:
            raise VerificationError(f"Cannot start the verifier: {error}") from None

    def _ask(self, job: str, arguments: dict[str, Any], seconds: float) -> Any:
        process = self._process
        assert process is not None and process.stdin is not None
        with contextlib.suppress(OSError):  # Its death shows as the end of its output.
            print(json.dumps({"job": job, **arguments}, default=str), file=process.stdin, flush=True)
        started = switched = time.monotonic()
        in_converted_code = False
        while True:
            try:
                line = self._lines.get(timeout=max(0, started + seconds - time.monotonic()))
            except queue.Empty:
                process.kill()
                self.close()
                # Only a long stay in the converted code is a hang. Otherwise the model is just slow.
                hung = in_converted_code and time.monotonic() - switched > seconds / 2
                raise JobLost(f"not finished after {seconds:g} s (see --timeout)", hung) from None
            if line is None:
                status = process.wait()
                self.close()
                cause = f"the process ended with status {status} {self._last_words()}".strip()
                raise JobLost(cause, in_converted_code, crashed=True)
            message = json.loads(line)
            if "error" in message:
                raise JobLost(message["error"])
            if "result" in message:
                return message["result"]
            in_converted_code, switched = message["converted"], time.monotonic()

    def _last_words(self) -> str:
        """XLA's fatal message, if there is one: a stack dump follows it."""
        lines = self._log.read_text(errors="replace").strip().splitlines()
        fatal = [line.partition("] ")[2] for line in lines if re.match(r"F\d{4} ", line)]
        return "".join(fatal[:1] or lines[-1:])[:200]


def _forward(stream: IO[str], lines: queue.Queue[str | None]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(None)
