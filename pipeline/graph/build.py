"""One build of a config, whoever runs its tasks: what is still to do, and what to say at the end."""

import errno
import os
import shutil
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config import Config, Dataset
from pipeline.config.yaml_files import parse_config, read_settings
from pipeline.errors import ConfigError, DatasetError, PrepadError, printable, suggestion
from pipeline.fields.collection import Fields
from pipeline.files import STORE, write_atomically
from pipeline.graph.housekeeping import build_lock, disk_size, remove, unneeded
from pipeline.graph.jobs import JOBS
from pipeline.graph.likeness import model_folder, stored_model, with_settings_of
from pipeline.graph.planning import make_tasks, pending_tasks, run_task
from pipeline.graph.summary import format_size, summary
from pipeline.sources.inputs import Digests, Inputs
from pipeline.sources.reading import open_source
from pipeline.stages.base import Workspace
from pipeline.stages.published import refuse_foreign_manifest
from pipeline.stages.task import Task, TaskGraph
from pipeline.storage.artifacts import Artifacts
from pipeline.storage.manifest import read_manifest
from pipeline.user_code import failure_in

WORTH_PRUNING = 200_000_000
READY = "ready"  # beside the receipt of a dataset that another has waited for
ERROR_MARK = "Error: "  # in a log


def checked_config(settings: Mapping[str, Any], only: Collection[str] = ()) -> Config:
    config = parse_config(dict(settings))
    for name in only:
        if name not in config.datasets:
            raise ConfigError(f"there is no dataset {name!r}. {suggestion(name, config.datasets, 'Datasets')}")
    datasets: dict[str, Dataset] = {}  # each after the one that it is like

    def add(name: str, waiting: list[str]) -> None:
        dataset, like = config.datasets[name], config.datasets[name].like
        if name in waiting:
            raise ConfigError(f"datasets.{name}.like: {' is like '.join([*waiting, name])}. One must be fitted.")
        if like in config.datasets and like not in datasets:
            add(like, [*waiting, name])
        try:
            model = like and (datasets.get(like) or stored_model(like, config.results))
            dataset = with_settings_of(dataset, model, is_own=like in datasets) if model else dataset
            datasets[name] = Fields(dataset).checked(model.fields if model else ())
            for split in dataset.splits:
                open_source(dataset, split, Path())
        except ConfigError as error:
            raise ConfigError(f"datasets.{name}.{error}") from None

    for name in config.datasets:
        if name not in datasets and (name in only or not only):
            add(name, [])
    return msgspec.structs.replace(config, datasets=datasets)


def load_config(*paths: str | Path, overrides: dict[str, Any] | None = None, only: Collection[str] = ()) -> Config:
    settings = read_settings(*paths, overrides=overrides)
    try:
        return checked_config(settings, only)
    except ConfigError as error:
        raise ConfigError(f"{', '.join(map(str, paths))}: {error}") from None


class Build:
    """The task graphs of a config's datasets, and which of their tasks are pending."""

    def __init__(self, config: Config) -> None:
        self.config, self.artifacts = config, Artifacts(Path(config.results))
        self.workspaces = {name: self._unplanned(name) for name in config.datasets}
        self.pending: dict[str, list[Task]] = {}
        self._owners: dict[str, Workspace] = {}
        for name in config.datasets:
            refuse_foreign_manifest(self.artifacts.path(name))

    def _unplanned(self, name: str) -> Workspace:
        return Workspace(TaskGraph(name, self.config.results, self.config.datasets[name], {}), Path(), self.artifacts)

    def lock(self, *, wait: bool) -> bool:
        """Builds and `prune` in one results folder take turns."""
        self.held = build_lock(self.artifacts.results)
        if wait:
            self.held.acquire(
                lambda: print(f"Waiting for another build in {self.config.results}/ ...", file=sys.__stderr__)
            )
        return self.held.try_acquire()

    def awaited_by(self, name: str) -> str | None:
        """The dataset of this config that must be published before this one can be planned."""
        if (like := self.config.datasets[name].like) not in self.config.datasets:
            return None
        graph = self.workspaces[like].graph
        return None if graph.is_complete and not self.artifacts.problem(graph.tasks[-1].folder) else like

    def plan(self, names: Collection[str]) -> None:
        config, digests = self.config, Digests(Path(), self.artifacts.results)
        try:
            for name in names:
                dataset = config.datasets[name]
                if self.awaited_by(name):
                    self.workspaces[name] = self._unplanned(name)
                else:
                    like = model_folder(dataset.like, config.results, config.datasets) if dataset.like else None
                    self.workspaces[name] = make_tasks(name, dataset, config.results, Inputs(digests), like)
        finally:
            digests.save()
        for name in names:
            workspace = self.workspaces[name]
            graph, last = workspace.graph, workspace.graph.tasks[-1:]
            pending = pending_tasks(workspace, last[0].needs if graph.is_complete else graph.by_folder)
            must_publish = graph.is_complete and (pending or self.artifacts.problem(last[0].folder))
            self.pending[name] = [*pending, *last] if must_publish else pending
            self._owners = dict.fromkeys(graph.by_folder, workspace) | self._owners

    def prepare(self, names: Collection[str]) -> None:
        """Store the graphs. Snakemake takes a receipt for a finished job, so those of unusable artifacts go."""
        for name in names:
            graph = self.workspaces[name].graph
            if not graph.tasks:
                continue
            path, content = self.artifacts.path(graph.path), msgspec.json.encode(graph)
            if not path.exists() or path.read_bytes() != content:
                write_atomically(path, content)
                self.pending[name] = self.pending[name] or graph.tasks[-1:]  # The manifest holds its checksum.
            for task in self.pending[name]:
                is_sealed = self.artifacts.receipt_path(task.folder).exists()
                if is_sealed and (task.stage == "published" or self.artifacts.problem(task.folder)):
                    self.artifacts.invalidate(task.folder)
            if self.pending[name]:
                (self.artifacts.path(graph.tasks[-1].folder) / READY).unlink(missing_ok=True)
                path.touch()  # Snakemake reruns another workflow's training rule only for a newer file upstream.

    def task_of(self, folder: str) -> tuple[Workspace, Task]:
        """Datasets may share a task. Then it runs for the first."""
        return self._owners[folder], self._owners[folder].graph.by_folder[folder]

    def pending_tasks(self) -> Iterator[tuple[Workspace, Task]]:
        return map(self.task_of, dict.fromkeys(task.folder for tasks in list(self.pending.values()) for task in tasks))

    def failures(self) -> Iterator[str]:
        """The messages in the logs of the tasks that failed, on whichever machine they ran."""
        for _, task in self.pending_tasks():
            with suppress(OSError):
                log = log_path(self.artifacts.results, task.folder).read_text(encoding="utf-8")
                if ERROR_MARK in log:
                    yield log[log.index(ERROR_MARK) :].removesuffix("\n")

    def finish(self) -> str:
        """Remove what is not to be kept, and return the summary."""
        results, graphs = self.artifacts.results, [workspace.graph for workspace in self.workspaces.values()]
        graphs = [graph for graph in graphs if graph.is_complete and not self.artifacts.problem(graph.tasks[-1].folder)]
        lines = [summary(results / graph.name, read_manifest(results / graph.name)) for graph in graphs]
        shutil.rmtree(results / STORE / JOBS, ignore_errors=True)
        passing = {results / task.folder for graph in graphs for task in graph.tasks if not task.kept}
        try:
            spare = set(unneeded(results))
            for path in spare & passing:
                remove(path)
            if (size := disk_size(spare - passing)) >= WORTH_PRUNING:
                lines.append(f"{format_size(size)} in {results}/ belongs to earlier builds; `prepad prune` frees it.")
        except (PrepadError, OSError) as error:
            lines.append(f"Cached artifacts were not tidied: {error}")
        return "\n\n".join(lines)


def log_path(results: Path, folder: str) -> Path:
    """The rules pass a folder with wildcards."""
    owner, stage, key = folder.split("/")
    return results / STORE / "logs" / (f"{stage}-{key}.log" if owner == STORE else f"{stage}-{owner}-{key}.log")


def write_log(workspace: Workspace, task: Task, *lines: str) -> None:
    with suppress(OSError):
        path = log_path(workspace.artifacts.results, task.folder)
        os.makedirs(path.parent, exist_ok=True)
        path.write_text(printable("\n".join([task.describe(workspace.graph.name), *lines, ""])), encoding="utf-8")


def run_logged(workspace: Workspace, task: Task) -> list[str]:
    """Run a task, and return the lines of its log. Until it ends, the log holds the share that is done."""
    began = reported = time.monotonic()

    def report(done: float) -> None:
        nonlocal reported
        if time.monotonic() > reported + 0.25:
            reported = time.monotonic()
            write_log(workspace, task, f"{min(done, 0.99):.0%}")

    workspace, failure = replace(workspace, report=report, remarks=[]), None
    try:
        run_task(workspace, task)
    except Exception as error:
        if not (failure := _explained(error, workspace, task)):
            raise
        write_log(workspace, task, f"{ERROR_MARK}{failure}")
        raise failure from None
    lines = [*workspace.remarks, f"Done in {time.monotonic() - began:.2f} s."]
    write_log(workspace, task, *lines)
    return lines


def _explained(error: Exception, workspace: Workspace, task: Task) -> PrepadError | None:
    """None for a fault of prepad's own, which should keep its traceback."""
    if isinstance(error, PrepadError):
        return error
    if isinstance(error, MemoryError):
        label = task.describe(workspace.graph.name)
        return DatasetError(f"{label}: out of memory.\nUse fewer cores, or a smaller shards.size_mb.")
    if failure := failure_in(workspace.graph.settings_files, workspace.root, error):
        return failure
    if not isinstance(error, OSError):
        return None
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    advice = "Free some space (`prepad prune` may help)" if is_full else "Put that right"
    where = error.filename or workspace.artifacts.path(task.folder)
    return DatasetError(f"{where}: {error.strerror or error}.\n{advice}, and run the build again.")
