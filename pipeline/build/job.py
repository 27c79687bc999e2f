"""Run one task for a rule, and say how it went."""

import errno
import gc
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.build.artifacts import Artifacts
from pipeline.build.linked_files import has_linked_files
from pipeline.build.recipe import Recipe, Task
from pipeline.build.stages import run_task
from pipeline.build.workspace import Workspace
from pipeline.errors import PrepadError, printable

ERROR_MARK = "Error: "
_QUIET_SECONDS = 2
_LIGHT_READING = 2 << 20
_LIGHT_BATCHING = 128 << 20


class Order(NamedTuple):
    recipe: str  # its path
    folder: str
    threads: int
    log: str
    downloads: list[str]


class _Progress:
    def __init__(self, label: str) -> None:
        self._label, self._began, self._shown = label, time.monotonic(), 0.0

    def show(self, done: float) -> None:
        elapsed = time.monotonic() - self._began
        if elapsed > max(_QUIET_SECONDS, self._shown + 0.25) and sys.stderr.isatty():
            self._shown = elapsed
            # The cursor goes back to the line's start, so that other jobs and Snakemake write over it.
            line = f"\r{self._label}: {min(done, 0.99):.0%}, {elapsed:.0f} s\x1b[K"
            print(line, end="\r", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._shown:
            print("\x1b[K", end="", file=sys.stderr, flush=True)


class _NoPandas:
    """Where pandas is installed, Arrow spends a third of a second importing it, to learn that a list is no Series."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@contextmanager
def _without_pandas(wanted: bool) -> Iterator[None]:
    finders = [] if wanted else [_NoPandas()]
    sys.meta_path[:0] = finders
    try:
        yield
    finally:
        del sys.meta_path[: len(finders)]


def is_light(recipe: Recipe, task: Task) -> bool:
    """Whether starting a process, and importing NumPy and Arrow in it, would be much of its time."""
    if task.stage in ("counts", "vocabularies", "tokens"):
        return task.bytes <= _LIGHT_READING and not recipe.dataset.transform and not has_linked_files(recipe.dataset)
    return task.bytes <= _LIGHT_BATCHING or task.stage == "published"


def configure_libraries() -> None:
    """Jobs have threads of their own. One thread inside each library also keeps floating-point sums the same."""
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMEXPR")})
    os.environ.update(TOKENIZERS_PARALLELISM="false", ARROW_DEFAULT_MEMORY_POOL="system")  # One pool with NumPy's.
    gc.set_threshold(200_000, 50, 50)  # Records hold no cycles, and are made by the hundred thousand.


def run_job(recipe: Recipe, order: Order, encoders: dict[str, Any] | None = None) -> bool:
    """`encoders` carries loaded tokenizers from one job to the next."""
    task = recipe.by_folder[order.folder]
    label, began = task.describe(recipe.name), time.monotonic()
    progress, failure = _Progress(label), None
    local = dict(zip(recipe.remote_files(task), order.downloads, strict=True))
    artifacts, loaded = Artifacts(Path(recipe.results)), {} if encoders is None else encoders
    try:
        with _without_pandas(wanted=bool(recipe.dataset.transform)):
            run_task(Workspace(recipe, Path(), artifacts, order.threads, progress.show, local, loaded), task)
    except PrepadError as error:
        failure = str(error)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some space (`prepad prune` may help)" if full else "Put that right"
        where = error.filename or Path(recipe.results, task.folder)
        failure = f"{where}: {error.strerror or error}.\n{advice}, and run the build again."
    except MemoryError:
        failure = f"{label}: out of memory.\nUse fewer cores, or a smaller shards.size_mb."
    progress.clear()
    report_outcome(label, order.log, f"Done in {time.monotonic() - began:.2f} s{_peak_memory()}.", failure)
    return not failure


def report_outcome(label: str, log: str, done: str = "", failure: str | None = None) -> None:
    """In the log and, after a failure, on the terminal."""
    outcome = ERROR_MARK + printable(failure) if failure else done
    with suppress(OSError):
        Path(log).write_text(f"{label}\n{outcome}\n", encoding="utf-8")
    if failure:
        print(outcome, file=sys.stderr)


def _peak_memory() -> str:
    """Linux only. `getrusage` would report the parent's peak where that is higher."""
    with suppress(OSError, IndexError):
        return f", peak memory {int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0]) >> 10} MB"
    return ""
