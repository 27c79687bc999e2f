"""`downloads`: fetch a remote raw file, once for all the tasks that read it."""

from collections.abc import Iterator

from pipeline.errors import InputError
from pipeline.files import replacing
from pipeline.object_store import ObjectStore, is_on_the_hub, is_remote
from pipeline.stages.base import Stage
from pipeline.stages.task import Task

OBJECT = "object"


class Downloads(Stage):
    name, is_shared, reads_whole_graph = "downloads", True, False

    def tasks(self) -> Iterator[Task]:
        """Files of the hub are kept, so that a later build needs no network."""
        for url in filter(is_remote, self.graph.digests):
            yield self.task((url, self.graph.digests[url]), file=url, kept=is_on_the_hub(url))

    def run(self, task: Task) -> None:
        store = ObjectStore()
        with replacing(self.artifacts.path(task.folder) / OBJECT) as temporary:
            store.download(task.file, temporary)
            if (store.digest(task.file), store.size(task.file)) != (
                self.graph.digests[task.file],
                temporary.stat().st_size,
            ):
                raise InputError(f"{task.file} has changed since the build began.\nRun the build again.")
        self.artifacts.seal(task.folder, [OBJECT])

    def minutes(self, task: Task) -> int:
        return 600
