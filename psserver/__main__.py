"""A child process of `launcher.LocalTier`: `python -m psembed.psserver ROLE ARGUMENTS_AS_JSON`."""

import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path


def _exit_with_parent(folder: str) -> None:
    """The parent holds our standard input open, and the kernel closes it however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(role: str, arguments: dict) -> None:
    threading.Thread(target=_exit_with_parent, args=[arguments.pop("folder")], daemon=True).start()
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if role == "coordinator":
        from psembed.psserver.coordinator.process import run_coordinator

        arguments["state"] = Path(arguments["state"])
        run_coordinator(**arguments, stop=stop, announce=lambda address: print(address, flush=True))
    else:
        from psembed.psserver.server.process import run_server

        run_server(**arguments, stop=stop, announce=lambda _: None)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
