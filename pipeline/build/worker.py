"""A process that runs one job after another, so that its imports and its tokenizers serve more than one.

python -m pipeline.build.worker SOCKET
"""

import os
import selectors
import signal
import socket
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from pipeline.build.job import Order, configure_libraries, is_light, run_job
from pipeline.build.recipe import read_recipe

_IDLE_SECONDS = 1  # Then it exits, and gives its memory back.


def serve(connection: socket.socket) -> None:
    """Answer each order with whether it succeeded, while orders keep coming."""
    recipe_at, encoders = cache(read_recipe), dict[str, Any]()
    waiting = selectors.DefaultSelector()
    waiting.register(connection, selectors.EVENT_READ)
    for line in connection.makefile("rb"):
        order = msgspec.json.decode(line, type=Order)
        recipe = recipe_at(Path(order.recipe))
        task = recipe.by_folder[order.folder]
        if task.stage != "tokens" and not is_light(recipe, task):
            encoders.clear()  # These jobs need the room.
        trains = task.stage == "vocabularies"  # The trainers run threads of their own.
        os.environ["TOKENIZERS_PARALLELISM"] = str(trains).lower()
        if trains:
            os.environ["RAYON_NUM_THREADS"] = str(order.threads)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # The log gives this job's peak memory.
        succeeded = run_job(recipe, order, encoders)
        sys.stdout.flush()
        with suppress(ConnectionError):  # The build was killed.
            connection.sendall(bytes([succeeded]))
        if not waiting.select(_IDLE_SECONDS):
            break
    os._exit(0)  # Tearing down the libraries takes as long as a small job.


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Snakemake reports a Ctrl-C, and the next build tidies up.
    configure_libraries()
    own = socket.socket(fileno=int(sys.argv[1]))
    own.set_inheritable(False)
    serve(own)
