"""A whole build as the workflow sees it: the recipes of a config, and which of their tasks are still to do."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from pipeline.build.artifacts import RECEIPT, Artifacts
from pipeline.build.digests import Digests
from pipeline.build.housekeeping import build_lock
from pipeline.build.job import Order
from pipeline.build.linked_files import has_linked_files
from pipeline.build.partition import holds_the_gil
from pipeline.build.recipe import LINKED_ROWS, MAX_THREADS, SHARED_STAGES, STORE, Recipe, Task
from pipeline.build.stage_info import TokensInfo
from pipeline.build.survey import Survey
from pipeline.build.workers import Workers
from pipeline.config import Config
from pipeline.files import Lock, write_atomically

_BYTES_A_THREAD = 2 << 20
_PLANNER_BYTES = 64  # a row


class Schedule:
    def __init__(self, config: Config) -> None:
        self.config, self.artifacts = config, Artifacts(Path(config.results))
        self.recipes: dict[str, Recipe] = {}
        self.pending: dict[str, list[Task]] = {}
        self._owners: dict[str, Recipe] = {}
        self._lock: Lock | None = None

    def lock(self, *, wait: bool) -> bool:
        """Held until this process ends, so that builds and `prune` in one results folder take turns."""
        self._lock = build_lock(self.artifacts.results)
        if wait:
            self._lock.acquire(
                lambda: print(f"Waiting for another build in {self.config.results}/ ...", file=sys.stderr)
            )
        return self._lock.try_acquire()

    def survey(self) -> "Schedule":
        digests = Digests(Path(), self.artifacts.results)
        try:
            for name, dataset in self.config.datasets.items():
                self.recipes[name] = Survey(name, dataset, self.config.results, digests).recipe()
        finally:
            digests.save()
        for name, recipe in self.recipes.items():
            publish = recipe.tasks[-1]
            pending = self.artifacts.pending(recipe, publish.needs)
            self.pending[name] = [*pending, publish] if pending or self.artifacts.fault(publish.folder) else []
            self._owners |= {folder: recipe for folder in recipe.by_folder if folder not in self._owners}
        return self

    def prepare(self) -> None:
        """Snakemake takes a receipt's existence for a finished job, so the receipts of unusable artifacts go."""
        for name, recipe in self.recipes.items():
            path, content = self.artifacts.path(recipe.path), msgspec.json.encode(recipe)
            if not path.exists() or path.read_bytes() != content:
                write_atomically(path, content)
            for task in self.pending[name]:
                self.artifacts.void(task.folder)
            if self.pending[name]:
                path.touch()  # Snakemake reruns another workflow's training rule only for a newer file upstream.

    def receipt(self, folder: str) -> str:
        return str(self.artifacts.path(folder) / RECEIPT)

    def target(self, name: str) -> str:
        """The file to depend on for a dataset. It is new whenever the dataset is."""
        return self.receipt(self.recipes[name].tasks[-1].folder)

    def job(self, folder: str) -> "Job":
        recipe = self._owners[folder]
        return Job(self, recipe, recipe.by_folder[folder])

    def pending_tasks(self) -> Iterable[Task]:
        return {task.folder: task for tasks in self.pending.values() for task in tasks}.values()

    def log(self, task: Task) -> Path:
        return Path(self.log_path(task.stage, task.folder.split("/")[0], task.key))

    def log_path(self, stage: str, dataset: str, key: str) -> str:
        """The rules pass wildcards."""
        owner = "" if stage in SHARED_STAGES else f"{dataset}-"
        return str(self.artifacts.results / STORE / "logs" / f"{stage}-{owner}{key}.log")


class Job:
    """One task, with what Snakemake asks about it."""

    def __init__(self, schedule: Schedule, recipe: Recipe, task: Task) -> None:
        self._schedule, self._recipe, self._task = schedule, recipe, task

    def __str__(self) -> str:
        return self._task.describe(self._recipe.name)

    def recipe(self) -> str:
        return str(self._schedule.artifacts.path(self._recipe.path))

    def run(self, workers: Workers, threads: int, log: str, downloads: Sequence[str]) -> bool:
        return workers.run(self._recipe, Order(self.recipe(), self._task.folder, threads, log, list(downloads)))

    def receipts(self) -> list[str]:
        """A finished job leaves out what it lacks now, or Snakemake would redo it along with that."""
        receipts = list(map(self._schedule.receipt, self._task.needs))
        is_done = Path(self._schedule.receipt(self._task.folder)).exists()
        return [path for path in receipts if not is_done or Path(path).exists()]

    def remote_files(self) -> list[str]:
        return self._recipe.remote_files(self._task)

    def threads(self, cores: int) -> int:
        """As many as it can use: threads share one loaded tokenizer, where each process must load its own."""
        task, dataset = self._task, self._recipe.dataset
        if task.stage in ("counts", "tokens") and holds_the_gil(dataset) and not has_linked_files(dataset):
            return 1
        # Segments of one long recording make much work of few bytes.
        rows = task.stage == "tokens" and self._recipe.parts[task.split][task.number].rows
        useful = (rows[1] - rows[0]) // LINKED_ROWS if rows else task.bytes // _BYTES_A_THREAD
        if task.stage == "shards":  # Writers load nothing, and are faster as processes.
            return max(1, min(useful, cores // task.of, 3))
        # With 8 cores, two jobs of 4 threads keep all busy, and one of 6 would not.
        return max(1, min(useful, cores // -(-cores // MAX_THREADS)))

    def mem_mb(self) -> int:
        task, megabytes = self._task, self._task.bytes >> 20
        if task.stage in ("shapes", "plans"):
            return 200 + (_PLANNER_BYTES * self._examples() >> 20)
        if task.stage == "shards":
            return 400 + round(18 * min(self._recipe.dataset.shards.size_mb, 4 * megabytes + 1))
        return 200 if task.stage == "published" else min(1000, 600 + 10 * megabytes)

    def _examples(self) -> int:
        """Counted once the split is tokenized, which is when Snakemake asks last. Before that, a guess."""
        parts = self._recipe.find("tokens", self._task.split)
        try:
            return sum(self._schedule.artifacts.info(part.folder, TokensInfo).examples for part in parts)
        except (OSError, msgspec.DecodeError):
            return self._task.bytes // 100

    def runtime_minutes(self) -> int:
        """Enough for the slowest path: the reference tokenizer on one thread, at 2 MB a second."""
        return 10 + (self._task.bytes >> 20) // (120 if self._task.stage in ("counts", "tokens") else 1200)
