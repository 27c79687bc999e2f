"""One progress bar for a whole build. It reads the tasks' logs, so it works wherever they run."""

import re
import sys
import threading
from contextlib import suppress
from typing import TextIO

from pipeline.graph.build import Build, log_path
from pipeline.stages.task import Task

_INTERVAL_SECONDS = 0.3
_TIME_A_BYTE = {"counts": 10, "tokens": 10, "shards": 3}  # roughly, against 1 for the other stages


class Progress:
    """Shown while the block runs, if the stream is a terminal or a notebook."""

    def __init__(self, build: Build, stream: TextIO | None) -> None:
        self._build, self._stream, self._ended = build, stream, threading.Event()
        self._thread, self._finished = threading.Thread(target=self._draw, daemon=True), set[str]()

    def __enter__(self) -> None:
        if self._stream and (self._stream.isatty() or "ipykernel" in sys.modules):
            self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()

    def _share_done(self, task: Task) -> float:
        artifacts = self._build.artifacts
        if task.folder in self._finished or artifacts.receipt_path(task.folder).exists():
            self._finished.add(task.folder)
            return 1
        with suppress(OSError):
            if found := re.search(rb"\n(\d+)%\n$", log_path(artifacts.results, task.folder).read_bytes()):
                return int(found[1]) / 100
        return 0

    def _draw(self) -> None:
        from tqdm import tqdm

        class Bar(tqdm):
            monitor_interval = 0  # Its thread would outlive the build.

        style = "{percentage:3.0f}%|{bar:25}| {elapsed} {desc}"
        with Bar(total=1, desc="reading the inputs", file=self._stream, leave=False, bar_format=style) as bar:
            while not self._ended.wait(_INTERVAL_SECONDS):
                tasks = [
                    (workspace.graph.name, task, self._share_done(task))
                    for workspace, task in self._build.pending_tasks()
                ]
                weights = [(1 + task.bytes) * _TIME_A_BYTE.get(task.stage, 1) for _, task, _ in tasks]
                bar.n = sum(weight * done for weight, (_, _, done) in zip(weights, tasks, strict=True)) / max(
                    sum(weights), 1
                )
                labels = (f"{name}: {task.stage}" for name, task, done in tasks if done < 1)
                bar.set_description_str(next(labels, bar.desc))
