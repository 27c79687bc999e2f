"""The processes that run Snakemake's jobs.

There is one rule: a job goes to the worker that finished last, which has the libraries and the tokenizer loaded, and a
worker that has grown too large is replaced.
"""

import ctypes
import gc
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from loky import ProcessPoolExecutor
from loky.process_executor import ShutdownExecutorError, TerminatedWorkerError

from pipeline.errors import DatasetError

if TYPE_CHECKING:  # The first worker is started before anything that is slow to import.
    from pipeline.graph.jobs import Job

_LARGEST_KEPT_MB = 650
_IDLE_SECONDS = 10  # Then a worker exits, and gives its memory back.
# A job frees and takes blocks of megabytes all the time. Keeping them, in huge pages, saves most of its page faults.
# Few arenas, or each thread would keep blocks of its own.
_ALLOCATOR = ("hugetlb=1", "arena_max=3", f"mmap_threshold={32 << 20}", f"trim_threshold={64 << 20}")


def _environment() -> dict[str, str]:
    tunables = [*(f"glibc.malloc.{each}" for each in _ALLOCATOR), os.environ.get("GLIBC_TUNABLES", "")]
    # Jobs have threads of their own. One thread inside each library also keeps floating-point sums the same.
    return {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMEXPR")} | {
        "GLIBC_TUNABLES": ":".join(filter(None, tunables)),  # The user's come last, and so count.
        "ARROW_DEFAULT_MEMORY_POOL": "system",  # One pool with NumPy's.
        "TOKENIZERS_PARALLELISM": "false",
        "RAYON_NUM_THREADS": "6",
        "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # The rule above decides that.
        "PYTHONSAFEPATH": "1",  # A user's own modules in the working directory must not be imported.
    }


class Workers:
    """Runs tasks in processes that are kept from one task to the next."""

    def __init__(self, cores: int) -> None:
        # A pool for each worker: in a common one, any worker might get the job, and one's death would fail all.
        self._idle: list[ProcessPoolExecutor] = []
        self._busy: set[ProcessPoolExecutor] = set()
        self._cores, self._taking = cores, threading.Lock()

    def keep_one_ready(self) -> None:
        """Start a worker ahead of its job, as its imports take half a second."""
        with self._taking:
            if not self._idle:
                self._idle.append(_new_worker())
                self._idle[0].submit(_import_libraries)

    def run(self, job: "Job") -> None:
        with self._taking:
            worker = self._idle.pop() if self._idle else _new_worker()
            self._busy.add(worker)
        if job.threads < self._cores:
            self.keep_one_ready()
        megabytes = float("inf")
        try:
            megabytes = worker.submit(_work, msgspec.json.encode(job)).result()
        except (TerminatedWorkerError, ShutdownExecutorError) as error:
            cause = _cause_of_death(str(error)) if worker in self._busy else "was interrupted."
            raise DatasetError(f"{job.task.describe(job.graph.name)}: its process {cause}") from None
        finally:
            self._busy.discard(worker)
            if megabytes <= _LARGEST_KEPT_MB:
                self._idle.append(worker)
            else:
                worker.shutdown(kill_workers=True)

    def stop(self) -> None:
        """Jobs that are still running fail."""
        for workers in (self._idle, self._busy):
            while workers:
                workers.pop().shutdown(kill_workers=True)


def _new_worker() -> ProcessPoolExecutor:
    options = {"initializer": _end_with, "initargs": (os.getpid(),), "timeout": _IDLE_SECONDS, "env": _environment()}
    return ProcessPoolExecutor(1, **options)


def _cause_of_death(report: str) -> str:
    status = report.partition("{")[2].partition("}")[0]
    if "SIGINT" in status:
        return "was interrupted."
    if "SIGKILL" in status:
        return "was killed, perhaps for lack of memory.\nUse fewer cores, or a smaller shards.size_mb."
    return f"ended with {status or 'no message'}."


# The rest runs in a worker.

_encoders: dict[str, Any] = {}


def _end_with(parent: int) -> None:
    """Nothing is lost by ending at once: the next build tidies up."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


def _import_libraries() -> None:
    import_module("pipeline.graph.build")


def _work(encoded: bytes) -> int:
    """Returns the megabytes that the worker holds afterwards."""
    from pipeline.graph.build import run_logged, write_log
    from pipeline.graph.jobs import Job

    job = msgspec.json.decode(encoded, type=Job)
    workspace = replace(job.workspace(), encoders=_encoders)
    if _encoders and job.task.folder.startswith(f"{job.graph.name}/"):
        _encoders.clear()  # The later stages need the room, which glibc gives back only when it is asked.
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # The log gives this job's own peak memory.
    began = time.process_time()
    try:
        lines = run_logged(workspace, job.task)
    finally:
        sys.stdout.flush()  # A hook may have printed, and the worker ends by a signal.
    costs = f"It took {time.process_time() - began:.2f} s of CPU time. Its peak memory was {_memory_mb('VmHWM')} MB."
    write_log(workspace, job.task, *lines, costs)
    return _memory_mb("VmRSS")


def _memory_mb(measure: str) -> int:
    """This process's VmRSS or its peak, VmHWM; 0 except on Linux. `getrusage` may report the parent's peak."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split(f"{measure}:")[1].split()[0]) >> 10
    return 0
