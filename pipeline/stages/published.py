"""`published`: gather what a dataset needs into its folder, and replace its manifest. Only this changes what loads."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from pipeline.config import CacheStrategy, LazyStrategy
from pipeline.errors import ConfigError, InputError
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
from pipeline.stages.overlaps import FOUND, overlap_note
from pipeline.stages.plans import PlansInfo
from pipeline.stages.shapes import Stretch
from pipeline.stages.shards import shard_borders
from pipeline.stages.splits import Outline, SplitStage
from pipeline.stages.task import Task
from pipeline.storage.manifest import (
    MANIFEST,
    FieldInfo,
    Manifest,
    Rejected,
    SequenceStatistics,
    Split,
    TokenPart,
    is_foreign,
)
from pipeline.storage.stored_plan import StoredPlan, named_pieces, pieces_of, read_table


def refuse_foreign_manifest(home: Path) -> None:
    if (home / MANIFEST).exists() and is_foreign((home / MANIFEST).read_bytes()):
        raise ConfigError(
            f"{home / MANIFEST} is not a file that prepad wrote, and the build would replace it.\n"
            "Choose another `results` folder or dataset name, or move that file away."
        )


class Published(SplitStage):
    name, version, reads_whole_graph = "published", 3, True

    @property
    def _home(self) -> Path:
        return self.artifacts.path(self.graph.name)

    def tasks(self) -> Iterator[Task]:
        is_lazy = self.dataset.lazy == LazyStrategy.ALL
        yield self.task(self.graph, [task.folder for task in self.graph.tasks if task.kept and not is_lazy])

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
        outlines = {name: self.artifacts.info(self.graph.folders("outlines", name)[0], Outline) for name in names}
        splits = {name: self._split(name, outline) for name, outline in outlines.items()}
        fields = next(iter(outlines.values())).fields
        return replace(manifest, splits=splits, fields={name: self._field(name, info) for name, info in fields.items()})

    def _own_files(self, folder: str) -> list[StoredFile]:
        return [file.under(folder.split("/", 1)[1]) for file in self.artifacts.receipt(folder).files]

    def _split(self, name: str, outline: Outline) -> Split:
        graph, artifacts, dataset, tasks = self.graph, self.artifacts, self.dataset, self.graph.find("plans", name)
        stretches = [artifacts.info(folder, Stretch) for folder in graph.folders("shapes", name)]
        plans = [artifacts.info(task.folder, PlansInfo) for task in tasks]
        pools, layout, tables = [pool for plan in plans for pool in plan.pools], plans[0].layout, self._tables(name)
        if not pools:
            raise self._nothing_planned(name, tables)
        kept = outline.rows_kept - sum(each.rows_excluded for each in stretches) - sum(p.rows_oversize for p in plans)
        identity = pools[0].identity if len(pools) == 1 else [pool.identity for pool in pools]
        split = Split(
            rows_read=outline.rows_read,
            rows_kept=kept,
            rows_left_out=outline.rows_read - kept,
            rows_truncated=outline.rows_truncated,
            rows_cut=sum(pool.rows_cut for pool in pools),
            examples=sum(pool.examples for pool in pools),
            supervised=sum(pool.supervised for pool in pools) if layout.targets else None,
            batches=sum(pool.batches for pool in pools),
            shapes=0,
            statistics={
                field: SequenceStatistics.joined([pool.statistics[field] for pool in pools])
                for field in pools[0].statistics
            },
            layout=layout,
            identity=content_key(identity, self.workspace.digests_of(graph.source_names(name))),
            notes=outline.notes,
            sources=graph.source_names(name),
            tables=tables,
            stretch_examples=[stretch.examples for stretch in stretches],
            pool_batches=[pool.batches for pool in pools],
            shard_batches=[],
            shards=[file for writer in graph.folders("shards", name) for file in self._own_files(writer)],
        )
        plan, shapes = StoredPlan(split, lambda file: self._home / file.path), set[tuple[int, ...]]()
        while plan.pools:  # one at a time, to hold few indexes
            index = plan.pools.pop(0).index
            split.shard_batches += np.diff(shard_borders(layout, index, dataset.shards.size_mb)).tolist()
            widths = index.widths[:, [axis.planned for axis in layout.axes]]
            shapes |= set(map(tuple, np.column_stack([index.heights, widths]).tolist()))
        split.shapes = len(shapes)
        split.notes += self._overlap(name, split, plan)
        if dataset.lazy != LazyStrategy.NONE:
            split.parts = list(map(self._linked, outline.parts))
            if dataset.cache == CacheStrategy.PROCESSED:
                split.first_use = f"shards/{graph.first_use_key(tasks[0])}"
        return split

    def _tables(self, split: str) -> dict[str, StoredFile]:
        pieces = defaultdict(list)
        for folder in self.graph.folders("shapes", split):
            for file in self._own_files(folder):
                pieces[Path(file.path).stem].append(file)
        for folder in self.graph.folders("plans", split):
            for file in self._own_files(folder):
                pieces[Path(file.path).name.split(".")[0].replace("rejects", "oversize")].append(file)
        return {key: file for name, own in pieces.items() for key, file in named_pieces(name, own).items()}

    def _nothing_planned(self, split: str, tables: dict[str, StoredFile]) -> InputError:
        def first_of(name: str) -> Rejected:
            with open(self._home / next(file.path for file in pieces_of(tables, name) if file.bytes), "rb") as lines:
                return msgspec.json.decode(lines.readline(), type=Rejected)

        if not any(file.bytes for file in pieces_of(tables, "oversize")):
            return self.nothing_kept(split, first_of("rejects"))
        first, problem = first_of("oversize"), "this row, like every other, is over max_frames or max_joint."
        return self.refusal(split, first.file, first.line, f"{problem}\nRaise the bound.")

    def _overlap(self, name: str, split: Split, plan: StoredPlan) -> Iterator[str]:
        found = [read_table(self.artifacts.path(folder) / FOUND) for folder in self.graph.folders("overlaps", name)]
        if found and len(examples := np.setdiff1d(np.concatenate(found), plan.table("excluded"))):
            stretch, _, rows = next(plan.by_stretch(examples[:1]))
            file, line = plan.stretches[stretch].table("origins")[rows[0]].tolist()
            yield overlap_note(name, self.dataset.training_split, len(examples), split.sources[file], line)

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
