"""What another process is told in order to run one task: its own share of the task graph, and nothing else."""

from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from pipeline.errors import DatasetError
from pipeline.files import STORE
from pipeline.sources.inputs import Known
from pipeline.stages.base import Stage, Workspace
from pipeline.stages.reading import ReadingStage
from pipeline.stages.task import Task, TaskGraph
from pipeline.storage.artifacts import Artifacts

JOBS = "jobs"  # in the store: a file for each job of a cluster, for as long as the build runs


class Job(Struct):
    """One task, with all that was decided about it when the build began."""

    task: Task
    threads: int
    graph: TaskGraph
    known: Known  # of the files that it reads

    @classmethod
    def of(cls, stage: Stage, task: Task, threads: int) -> "Job":
        graph, paths = stage.graph, stage.graph.settings_files
        parts = {task.split: [stage.part(task)]} if isinstance(stage, ReadingStage) else {}
        paths = [*paths, *(path for own in parts.values() for path in (*own[0].paths, *own[0].linked))]
        known = {path: stage.workspace.known[path] for path in paths if path in stage.workspace.known}
        if stage.reads_whole_graph:
            return cls(task, threads, graph, known)
        downloads = map(graph.by_folder.__getitem__, task.inputs("downloads"))
        # The last task gives the graph its key.
        tasks = [replace(each, needs=[]) for each in (*downloads, *graph.find_all("vocabularies"), graph.tasks[-1])]
        digests = {path: graph.digests[path] for path in filter(None, [*paths, task.file])}
        share = replace(graph, digests=digests, parts=parts, tasks=tasks, listings=[], bytes_of_whole=graph.bytes)
        return cls(task, threads, share, known)

    @classmethod
    def read(cls, results: Path, folder: str) -> "Job":
        try:
            return msgspec.json.decode(job_path(results, folder).read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError) as error:
            raise DatasetError(f"The build that started this job has ended ({error}).\nRun it again.") from None

    def workspace(self) -> Workspace:
        return Workspace(self.graph, Path(), Artifacts(Path(self.graph.results)), self.threads, known=self.known)


def job_path(results: Path, folder: str) -> Path:
    owner, stage, key = folder.split("/")
    return results / STORE / JOBS / f"{stage}-{owner}-{key}.json"
