"""Run one task for a rule, and say how it went."""

import errno
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.build.artifacts import Artifacts
from pipeline.build.recipe import Recipe
from pipeline.build.stages import run_task
from pipeline.build.workspace import Workspace
from pipeline.errors import PrepadError, printable

ERROR_MARK = "Error: "
_QUIET_SECONDS = 2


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


def run_job(recipe: Recipe, order: Order, encoders: dict[str, Any] | None = None) -> bool:
    """`encoders` carries loaded tokenizers from one job to the next."""
    task = recipe.by_folder[order.folder]
    label, began = task.describe(recipe.name), time.monotonic()
    progress, failure = _Progress(label), None
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # The log gives this job's own peak memory.
    local = dict(zip(recipe.remote_files(task), order.downloads, strict=True))
    artifacts, loaded = Artifacts(Path(recipe.results)), {} if encoders is None else encoders
    workspace = Workspace(recipe, Path(), artifacts, order.threads, progress.show, local, loaded)
    try:
        run_task(workspace, task)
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
    done = [*workspace.remarks, f"Done in {time.monotonic() - began:.2f} s, peak memory {memory_mb('VmHWM')} MB."]
    report_outcome(label, order.log, "\n".join(done), failure)
    return not failure


def report_outcome(label: str, log: str, done: str = "", failure: str | None = None) -> None:
    """In the log and, after a failure, on the terminal."""
    outcome = ERROR_MARK + printable(failure) if failure else done
    with suppress(OSError):
        Path(log).write_text(f"{label}\n{outcome}\n", encoding="utf-8")
    if failure:
        print(outcome, file=sys.stderr)


def memory_mb(measure: str) -> int:
    """This process's VmRSS or its peak, VmHWM; 0 except on Linux. `getrusage` may report the parent's peak."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split(f"{measure}:")[1].split()[0]) >> 10
    return 0
