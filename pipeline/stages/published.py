"""`published`: gather what a dataset needs into its folder, and replace its manifest. Only this changes what loads."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from pipeline.config import CacheStrategy, LazyStrategy
from pipeline.errors import ConfigError
from pipeline.files import (
    StoredFile,
    atomic_writer,
    content_key,
    describe_file,
    file_problem,
    remove_leftovers,
    replacing,
    write_atomically,
)
from pipeline.stages.base import Stage
from pipeline.stages.shapes import ShapesInfo
from pipeline.stages.shards import shard_borders
from pipeline.stages.task import Task
from pipeline.storage.manifest import MANIFEST, FieldInfo, Manifest, Split, TokenPart, is_foreign
from pipeline.storage.stored_plan import StoredPlan


def refuse_foreign_manifest(home: Path) -> None:
    if (home / MANIFEST).exists() and is_foreign((home / MANIFEST).read_bytes()):
        raise ConfigError(
            f"{home / MANIFEST} is not a file that prepad wrote, and the build would replace it.\n"
            "Choose another `results` folder or dataset name, or move that file away."
        )


class Published(Stage):
    name, version = "published", 2

    @property
    def _home(self) -> Path:
        return self.artifacts.path(self.graph.name)

    def tasks(self) -> Iterator[Task]:
        is_lazy = self.dataset.lazy == LazyStrategy.ALL
        yield self.task(self.graph, [task.folder for task in self.graph.tasks if task.kept and not is_lazy])

    def mem_mb(self, task: Task) -> int:
        return 300

    def run(self, task: Task) -> None:
        graph, dataset, home = self.graph, self.dataset, self._home
        for subfolders in ("", "recipes/", "tokens/*/", "tokenizers/*/"):
            remove_leftovers(home, subfolders)
        manifest = Manifest(
            name=graph.name,
            key=graph.key,
            format=dataset.shards.format,
            lazy=dataset.lazy,
            cache=dataset.cache,
            rename=dataset.rename,
            config=msgspec.to_builtins(dataset),
            recipe=describe_file(home, graph.path.split("/", 1)[1]),
        )
        if dataset.lazy != LazyStrategy.ALL:
            manifest = self.with_splits(manifest, graph.parts)
        refuse_foreign_manifest(home)
        with atomic_writer(home / MANIFEST) as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        files = [describe_file(home, MANIFEST), *manifest.files()]
        self.artifacts.seal(task.folder, [file.under("../..") for file in files])

    def with_splits(self, manifest: Manifest, names: Iterable[str]) -> Manifest:
        """Describe splits that are planned. Under `lazy: all`, the loader does this on first use."""
        splits = {name: self._split(name) for name in names}
        fields = self.artifacts.info(self.graph.folders("shapes", next(iter(splits)))[0], ShapesInfo).fields
        return replace(manifest, splits=splits, fields={name: self._field(name, info) for name, info in fields.items()})

    def _own_files(self, folder: str) -> list[StoredFile]:
        return [file.under(folder.split("/", 1)[1]) for file in self.artifacts.receipt(folder).files]

    def _split(self, name: str) -> Split:
        graph, artifacts, dataset = self.graph, self.artifacts, self.dataset
        (shapes,), (plan,) = graph.folders("shapes", name), graph.find("plans", name)
        split, index = artifacts.info(plan.folder, Split), StoredPlan.in_folder(artifacts.path(plan.folder)).index
        split.sources = graph.source_names(name)
        split.identity = content_key(split.identity, self.workspace.digests_of(split.sources))
        split.tables = {Path(file.path).stem: file for file in self._own_files(shapes)}
        for file in self._own_files(plan.folder):
            split.tables[Path(file.path).stem.replace("rejects", "oversize")] = file
        split.notes += [note for each in graph.folders("overlaps", name) for note in artifacts.info(each, list[str])]
        split.shard_batches = np.diff(shard_borders(split.layout, index, dataset.shards.size_mb)).tolist()
        split.shards = [file for writer in graph.folders("shards", name) for file in self._own_files(writer)]
        if dataset.lazy != LazyStrategy.NONE:
            split.parts = list(map(self._linked, artifacts.info(shapes, ShapesInfo).parts))
            if dataset.cache == CacheStrategy.PROCESSED:
                split.first_use = f"shards/{graph.first_use_key(plan)}"
        return split

    def _linked(self, part: TokenPart) -> TokenPart:
        """A second name for the tokens, inside the dataset's folder, so that a copy of the folder is complete."""
        files = [
            file
            for file in self._own_files(part.folder)
            if Path(file.path).stem in part.dtypes and Path(file.path).suffix in (".values", ".offsets")
        ]
        for file in files:
            source, target = self.artifacts.path(part.folder) / Path(file.path).name, self._home / file.path
            if not (target.exists() and (target.samefile(source) or not file_problem(self._home, file, read=True))):
                with replacing(target) as temporary:
                    try:
                        os.link(source, temporary)
                    except OSError:  # Some file systems have no hard links.
                        shutil.copyfile(source, temporary)
        return replace(part, folder=part.folder.split("/", 1)[1], files=files)

    def _field(self, name: str, info: FieldInfo) -> FieldInfo:
        if info.vocabulary is None:
            return info
        workspace, field = self.workspace, self.workspace.fields.tokenized[name]
        with workspace.reading([*self.graph.tokenizers.get(field.owner, {}).values(), *field.input_files()]):
            contents = {
                standard: path.read_bytes() for standard, path in workspace.tokenizer_files(field.owner).items()
            }
            contents = field.saved_tokenizer(contents)
        digests = {standard: xxhash.xxh3_128_hexdigest(content) for standard, content in contents.items()}
        folder, files = f"tokenizers/{content_key(list(digests.values()))}", []
        for standard, content in contents.items():
            files.append(StoredFile(f"{folder}/{standard}", len(content), digests[standard]))
            if file_problem(self._home, files[-1], read=True):
                write_atomically(self._home / files[-1].path, content)
        return replace(info, vocabulary=replace(info.vocabulary, files=files))
