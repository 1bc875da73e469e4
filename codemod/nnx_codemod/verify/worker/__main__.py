"""Answers jobs, one JSON object on each line of standard input and output."""

from __future__ import annotations

import json
import os
import queue
import threading
from typing import Any


def main() -> None:
    # The user's code may print and read, so the two pipes move out of its way.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pending: queue.Queue[Any] = queue.Queue()
    idle = threading.Event()

    def listen() -> None:
        for line in requests:
            idle.clear()
            pending.put(json.loads(line))
        if not idle.is_set():  # The command was killed, and nobody else would end a hanging job.
            os._exit(1)
        pending.put(None)

    def send(**message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    threading.Thread(target=listen, daemon=True).start()
    from nnx_codemod.verify.worker.jobs import Jobs

    jobs = Jobs(lambda entered: send(converted=entered))
    for request in iter(pending.get, None):
        try:
            answer = {"result": getattr(jobs, request.pop("job"))(**request)}
        except (Exception, SystemExit) as error:
            answer = {"error": jobs.explain(error)}
        idle.set()
        send(**answer)


if __name__ == "__main__":
    main()
