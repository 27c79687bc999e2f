"""Where a job runs once Snakemake has started it: in a worker, or in Snakemake's own process."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec

from pipeline.build.job import Order, is_light, report_outcome, run_job
from pipeline.build.recipe import Recipe, Task
from pipeline.config.fields import Trained

_WORKER_READS = 1 << 30  # bytes, and then it is replaced: gigatoken's cache grows with all that it has seen.
_FEW_THREADS = 2  # More leave a heap so scattered that the next job would start with hundreds of MB.
_LARGE_SPLIT = 2 << 30
# A job frees and takes blocks of megabytes all the time. Keeping them, in huge pages, saves most of its page faults.
# Few arenas, or each thread would keep blocks of its own.
_ALLOCATOR = ":".join(
    f"glibc.malloc.{each}"
    for each in ("hugetlb=1", "arena_max=3", f"mmap_threshold={32 << 20}", f"trim_threshold={64 << 20}")
)


def _needs_own_process(recipe: Recipe, task: Task) -> bool:
    """A hook may leave anything behind, and a trainer's thread pool keeps its first size."""
    if task.stage in ("shapes", "plans"):  # These need the most memory, and none of what a worker has kept.
        return task.bytes > _LARGE_SPLIT
    if task.stage == "vocabularies":
        return isinstance(getattr(recipe.dataset.fields[task.field], "tokenizer", None), Trained)
    return task.stage in ("counts", "tokens") and bool(recipe.dataset.transform)


class _Worker:
    def __init__(self) -> None:
        self.bytes_read = 0
        self._connection, theirs = socket.socketpair()
        with theirs:
            # -P: a user's own pipeline.py in the working directory must not be imported.
            command = [sys.executable, "-P", "-m", "pipeline.build.worker", str(theirs.fileno())]
            environment = os.environ | {"GLIBC_TUNABLES": _ALLOCATOR}
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment)

    def run(self, order: Order) -> bool | None:
        """None if the process has ended."""
        try:
            self._connection.settimeout(None)
            self._connection.sendall(msgspec.json.encode(order) + b"\n")
            answer = self._answer()
        except ConnectionError:
            return None
        return bool(answer[0]) if answer else None

    def _answer(self) -> bytes:
        """A child that a hook has forked may hold the connection open after the worker has died."""
        self._connection.settimeout(1)
        while True:
            has_ended = self._process.poll() is not None
            with suppress(TimeoutError):
                return self._connection.recv(1)
            if has_ended:
                return b""

    def stop(self) -> int:
        self._connection.close()
        return self._process.wait()


class Dispatcher:
    def __init__(self, *, is_guest: bool) -> None:
        """As a guest of another workflow it runs nothing in that one's process, and leaves no worker waiting."""
        self._is_guest, self._idle, self._running_here = is_guest, list[_Worker](), threading.Lock()

    def run(self, recipe: Recipe, order: Order) -> bool:
        task = recipe.by_folder[order.folder]
        is_alone = self._is_guest or _needs_own_process(recipe, task)
        waiting = None
        if not is_alone and task.stage != "published":  # That stays in the process that holds the lock.
            with suppress(IndexError):
                waiting = self._idle.pop()
        if not waiting and is_light(recipe, task) and not self._is_guest:
            with self._running_here:  # Threads that import a package at once may see it half loaded.
                return run_job(recipe, order)
        worker = waiting or _Worker()
        succeeded = worker.run(order)
        worker.bytes_read += task.bytes * (task.stage == "tokens")
        is_worn = worker.bytes_read >= _WORKER_READS or (task.stage == "tokens" and order.threads > _FEW_THREADS)
        if succeeded and not (is_alone or is_worn):
            self._idle.append(worker)
            return True
        status = worker.stop()
        if succeeded is None and waiting and not status:  # It had stopped waiting.
            return self.run(recipe, order)
        if succeeded is None and status != -signal.SIGINT:
            label = task.describe(recipe.name)
            killed = "was killed, perhaps for lack of memory.\nUse fewer cores, or a smaller shards.size_mb."
            cause = killed if status == -signal.SIGKILL else f"ended with status {status}."
            report_outcome(label, order.log, failure=f"{label}: its process {cause}")
        return bool(succeeded)
