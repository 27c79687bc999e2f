"""What the rules in workflow/ call: a `Build` whose tasks Snakemake runs as jobs."""

import atexit
import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from pipeline.errors import PrepadError, printable
from pipeline.files import write_atomically
from pipeline.graph.snakemake_adapter import (
    JobFailed,
    hide_tracebacks_of_failed_jobs,
    invocation_of,
    lift_rate_limit,
    runs_jobs_here,
)
from pipeline.graph.workers import Workers

if TYPE_CHECKING:
    from pipeline.graph.jobs import Job
    from pipeline.stages.base import Stage
    from pipeline.stages.task import Task

# `prepad build` puts its config's path and options here, as JSON. Snakemake would parse a --configfile by itself.
REQUEST = "PREPAD_BUILD_REQUEST"
closing_words: list[str] = []  # They are printed as the process ends, after Snakemake's own.
atexit.register(lambda: sys.stderr.writelines(f"{each}\n" for each in dict.fromkeys(closing_words)))


class Workflow:
    """Made while Snakemake reads the Snakefile: it takes the lock, and plans the build.

    On a cluster every job reads the Snakefile again. There it plans nothing, and reads the file of its own job.
    """

    def __init__(self, workflow: Any, module_config: dict[str, Any]) -> None:
        self._workflow, self._invocation = workflow, (invocation := invocation_of(workflow))
        self._request, self._running = json.loads(os.environ.get(REQUEST, "{}")), ExitStack()
        self._workers = Workers(invocation.cores if invocation.is_main else 1)
        runs_jobs = invocation.is_main and not (invocation.is_dry or invocation.is_module)
        if runs_jobs:
            self._workers.keep_one_ready()
        from pipeline.graph.build import Build, checked_config, load_config  # while that worker starts
        from pipeline.graph.jobs import Job
        from pipeline.graph.planning import stages_of
        from pipeline.graph.progress import Progress

        hide_tracebacks_of_failed_jobs()
        try:
            # Not with `configfile:`, which would merge config.yaml into a user's --configfile.
            files = self._request.get("files") or invocation.config_files or ["config.yaml"]
            options = {"overrides": invocation.overrides, "only": self._request.get("only", ())}
            self.build = Build(
                checked_config(module_config) if invocation.is_module else load_config(*files, **options)
            )
            self._may_write = invocation.is_main and self.build.lock(wait=not invocation.is_dry)
            self._stages = {name: stages_of(workspace) for name, workspace in self.build.workspaces.items()}
            self._has_planned, self._read_job = False, cache(partial(Job.read, self.build.artifacts.results))
            self._progress = partial(Progress, self.build, sys.__stderr__ if self._request.get("progress") else None)
            if invocation.is_main:
                with self._progress():
                    self.plan_once()
            if runs_jobs and not any(self.build.pending.values()):
                self.end(succeeded=True)
        except (PrepadError, OSError) as error:
            self._workers.stop()
            closing_words.append(f"Error: {printable(str(error))}")
            sys.exit(1)
        self.stages = {name: stage for own in self._stages.values() for name, stage in own.items()}

    def plan_once(self) -> None:
        if not self._has_planned:
            self._has_planned = True
            self._plan(list(self.build.config.datasets))

    def _plan(self, names: list[str]) -> None:
        from pipeline.graph.planning import stages_of

        self.build.plan(names)
        if self._may_write:
            self.build.prepare(names)
        self._stages |= {name: stages_of(self.build.workspaces[name]) for name in names}

    def is_planned(self, name: str) -> bool:
        return self.build.workspaces[name].graph.is_complete

    def waiting_for(self, name: str) -> list["Task"]:
        """The listings that must be made before a dataset's other tasks are known."""
        if not self.build.workspaces[name].graph.tasks:  # It has waited for the dataset that it is like.
            self.attempt(lambda: self._plan([name]))
        return [] if self.is_planned(name) else self.build.workspaces[name].graph.tasks

    def published(self, name: str) -> Path:
        """The folder of a dataset's last task, whose key is new whenever the dataset is."""
        if not self.is_planned(name):
            self.attempt(lambda: self._plan([name]))
        return self.build.artifacts.path(self.build.workspaces[name].graph.tasks[-1].folder)

    def job(self, folder: str) -> tuple["Stage", "Task"]:
        if not self._has_planned:
            job = self._read_job(folder)
            return self._stages[job.graph.name][job.task.stage], job.task
        workspace, task = self.build.task_of(folder)
        return self._stages[workspace.graph.name][task.stage], task

    def _job_to_run(self, folder: str, threads: int) -> "Job":
        from pipeline.graph.jobs import Job

        return Job.of(*self.job(folder), threads) if self._has_planned else self._read_job(folder)

    def input_receipts(self, task: "Task") -> list[str]:
        """The receipts that a task depends on.

        A finished task omits inputs that have since been pruned. Snakemake would otherwise rebuild them, and then it.
        """
        own, *needed = (self.build.artifacts.receipt_path(folder) for folder in (task.folder, *task.needs))
        is_finished = own.exists()
        return [str(path) for path in needed if not is_finished or path.exists()]

    def threads(self, stage: "Stage", task: "Task") -> int:
        """A job of a cluster keeps the number that it was submitted with."""
        return stage.threads(task, self._invocation.cores) if self._has_planned else self._read_job(task.folder).threads

    def hand_over(self, stage: "Stage", task: "Task") -> str:
        """Returns a job's folder. Snakemake asks before it submits the job to a cluster, so its file is written now."""
        from pipeline.graph.jobs import Job, job_path

        if self._may_write and not (self._invocation.is_dry or runs_jobs_here(self._workflow)):
            job = Job.of(stage, task, self.threads(stage, task))
            write_atomically(job_path(self.build.artifacts.results, task.folder), msgspec.json.encode(job))
        return task.folder

    def run(self, folder: str, threads: int) -> None:
        self.attempt(lambda: self._workers.run(self._job_to_run(folder, threads)))

    def attempt(self, work: Callable[[], object]) -> None:
        try:
            work()
        except PrepadError as error:
            closing_words.append(f"Error: {printable(str(error))}")
            raise JobFailed from None

    def start(self) -> None:
        from pipeline.graph.build import log_path

        for _, task in self.build.pending_tasks():
            log_path(self.build.artifacts.results, task.folder).unlink(missing_ok=True)
        if runs_jobs_here(self._workflow):
            lift_rate_limit(self._workflow)
        self._running.enter_context(self._progress())
        signal.signal(signal.SIGTERM, self._interrupt)  # Snakemake would wait for the jobs that are running.

    def _interrupt(self, *_: object) -> None:
        self._workers.stop()
        raise KeyboardInterrupt

    def end(self, *, succeeded: bool) -> None:
        gc.freeze()  # Python would spend 0.4 s collecting the objects of Snakemake as it exits.
        self._running.close()
        self._workers.stop()
        closing_words.extend([self.build.finish()] if succeeded else self.build.failures())
