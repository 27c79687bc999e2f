"""From a dataset's settings and files to its recipe. Every content key is made here."""

import os
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.build.digests import ABSENT, Digests
from pipeline.build.linked_files import cut_by_linked_files, has_linked_files
from pipeline.build.partition import partition
from pipeline.build.recipe import SHARED_STAGES, STORE, Part, Recipe, Stage, Task
from pipeline.config import Dataset, LazyStrategy
from pipeline.config import fields as f
from pipeline.errors import ConfigError, InputError
from pipeline.files import content_key
from pipeline.object_store import ObjectStore, is_remote
from pipeline.readers.sources import find_sources
from pipeline.tokenization.pretrained import pretrained_files

# Raise a stage's version whenever its output changes for the same input.
VERSIONS: dict[Stage, int] = {
    "counts": 2,
    "vocabularies": 2,
    "tokens": 3,
    "shapes": 1,
    "plans": 1,
    "shards": 2,
    "published": 2,
}
WRITER_BYTES = 512 << 20  # of raw input, for one job that writes shards


class Survey:
    def __init__(self, name: str, dataset: Dataset, results: str, digests: Digests) -> None:
        self._name, self._dataset, self._results, self._digests = name, dataset, results, digests
        self._remote = ObjectStore()
        self._seen: dict[str, str] = {}
        self._tasks: list[Task] = []
        self._tokenizers: dict[str, dict[str, str]] = {}

    def recipe(self) -> Recipe:
        return self._with_tasks(self._parts())

    @classmethod
    def renewed(cls, recipe: Recipe, digests: Digests) -> Recipe:
        """A stored recipe with the tasks of this release, for the same files. It keeps its name."""
        survey = cls(recipe.name, recipe.dataset, recipe.results, digests)
        survey._seen, survey._tokenizers = recipe.digests, recipe.tokenizers
        return replace(recipe, tasks=[*survey._with_tasks(recipe.parts).tasks[:-1], recipe.tasks[-1]])

    def _with_tasks(self, parts: dict[str, list[Part]]) -> Recipe:
        dataset = self._dataset
        vocabularies = {
            owner: self._vocabulary(owner, parts[dataset.training_split]) for owner in dataset.vocabulary_users()
        }
        fitted = [task.folder for task in self._tasks if task.stage == "vocabularies"]
        fields = [(name, self._token_settings(field)) for name, field in dataset.fields.items()]
        tokens = {
            split: [
                self._add(
                    "tokens",
                    (self._reading(part), fields, vocabularies),
                    fitted,
                    split=split,
                    number=number,
                    of=len(own),
                    bytes=part.bytes,
                )
                for number, part in enumerate(own)
            ]
            for split, own in parts.items()
        }
        learns_classes = any(isinstance(field, f.Classified | f.Features) for field in dataset.fields.values())
        training = [folder for split in (dataset.training_split, *dataset.holdout) for folder in tokens[split]]
        for split, own in tokens.items():
            self._add_batching(split, own, training if learns_classes else [], sum(part.bytes for part in parts[split]))
        kept = [task.folder for task in self._tasks if dataset.lazy != LazyStrategy.ALL and task.is_kept(dataset)]
        everything = (self._name, self._results, dataset, self._seen, self._tokenizers, parts, self._tasks)
        self._add("published", everything, kept)
        return Recipe(self._name, self._results, dataset, self._seen, self._tokenizers, parts, self._tasks)

    def _add(self, stage: Stage, ingredients: Any, needs: list[str], **details: Any) -> str:
        key = content_key(stage, VERSIONS[stage], ingredients)
        folder = f"{STORE if stage in SHARED_STAGES else self._name}/{stage}/{key}"
        self._tasks.append(Task(stage, folder, list(dict.fromkeys(needs)), **details))
        return folder

    def _add_batching(self, split: str, tokens: list[str], training: list[str], size: int) -> None:
        dataset = self._dataset
        shapes = self._add("shapes", (split, tokens, training), tokens + training, split=split, bytes=size)
        padding = [
            (field.pad_to, field.pad_value, field.pad_side)
            for field in dataset.fields.values()
            if isinstance(field, f.SequenceSettings)
        ]
        # Cutting conversations anywhere changes how many supervised tokens a batch has, which only the tokens tell.
        needs = [shapes, *tokens] if dataset.batching.pack and dataset.batching.pack.mode == "concat" else [shapes]
        ingredients = (shapes.rsplit("/", 1)[1], dataset.batching, padding, dataset.shards.size_mb)
        plan = self._add("plans", ingredients, needs, split=split, bytes=size)
        writers = -(-max(size, 1) // WRITER_BYTES) if dataset.lazy == LazyStrategy.NONE else 0
        for number in range(writers):
            ingredients_of_writer = (plan.rsplit("/", 1)[1], dataset.shards.format, number, writers)
            self._add(
                "shards",
                ingredients_of_writer,
                [plan, shapes, *tokens],
                split=split,
                number=number,
                of=writers,
                bytes=size // writers,
            )

    def _digest(self, path: str, *, required: bool = True) -> str:
        if path not in self._seen:
            self._seen[path] = self._remote.digest(path) if is_remote(path) else self._digests.of(path)
        if required and self._seen[path] == ABSENT:
            raise InputError(f"{path}: no such file, or not a regular one.\nPaths are relative to {os.getcwd()}.")
        return self._seen[path]

    def _size(self, path: str) -> int:
        self._digest(path)
        return self._remote.size(path) if is_remote(path) else self._digests.size(path)

    def _parts(self) -> dict[str, list[Part]]:
        dataset, parts = self._dataset, {}
        for split, files in dataset.splits.items():
            sources = find_sources(files, dataset.read, self._remote.list)
            parts[split] = partition(sources, dataset, self._digest, self._size)
            if dataset.lazy == LazyStrategy.ALL and any(is_remote(path) for source in sources for path in source.paths):
                raise ConfigError(
                    f"datasets.{self._name}.lazy: only the workflow fetches s3:// files, so `all` cannot."
                )
            if has_linked_files(dataset):
                parts[split] = [piece for part in parts[split] for piece in self._by_linked_files(part)]
        if dataset.holdout:
            whole = parts[dataset.training_split]
            shares = pairwise([0.0, *accumulate(dataset.holdout.values()), 1.0])
            for split, (low, high) in zip((*dataset.holdout, dataset.training_split), shares, strict=True):
                parts[split] = [
                    replace(part, share=(low, high), bytes=int(part.bytes * (high - low))) for part in whole
                ]
        return parts

    def _by_linked_files(self, part: Part) -> list[Part]:
        key = content_key(
            VERSIONS["tokens"], self._reading(part), [type(field).__name__ for field in self._dataset.fields.values()]
        )
        return cut_by_linked_files(
            part,
            key,
            self._dataset,
            Path(self._results),
            self._digests,
            lambda path: self._digest(path, required=False),
        )

    def _reading(self, part: Part) -> Any:
        """Everything that decides which rows a part has. File names do not."""
        dataset, hook = self._dataset, self._dataset.hook
        return (
            [replace(source, paths=list(map(self._digest, source.paths))) for source in part.sources],
            [self._seen[path] for path in part.linked],
            part.rows,
            part.blocks,
            part.share
            and (
                part.share,
                dataset.holdout_seed,
                [isinstance(field, f.SequenceSettings) for field in dataset.fields.values()],
            ),
            dataset.read,
            dataset.on_bad_row,
            hook and (self._digest(hook[0]), hook[1]),
            [(field.columns(name), field.side_columns(), field.optional) for name, field in dataset.fields.items()],
        )

    def _token_settings(self, field: f.Field) -> f.Field:
        """A field's settings, less those that act after tokenizing, and with bytes in place of paths."""
        if isinstance(field, f.SequenceSettings):
            field = replace(field, pad_to=None, pad_value=None, pad_side="right")
        if isinstance(field, f.Tokenized) and isinstance(field.tokenizer, f.Pretrained):
            field = replace(field, tokenizer=replace(field.tokenizer, name="", revision=""))
        return (
            replace(field, template=self._digest(field.template))
            if isinstance(field, f.Chat) and field.template
            else field
        )

    def _vocabulary(self, owner: str, parts: list[Part]) -> Any:
        """What stands for a tokenizer in the key of its tokens."""
        dataset = self._dataset
        field = dataset.fields[owner]
        assert isinstance(field, f.Tokenized)
        settings = field.tokenizer
        if isinstance(settings, f.Pretrained):
            files = self._tokenizers.get(owner) or pretrained_files(settings, Path(self._results, STORE, "hub"))
            self._tokenizers[owner] = files
            digests, size = (
                {name: self._digest(path) for name, path in files.items()},
                sum(part.bytes for part in parts),
            )
            return self._add("vocabularies", digests, [], field=owner, bytes=size)
        unit = (f.tag_of(settings), settings.lowercase) if isinstance(settings, f.Counted) else "pieces"
        assert isinstance(settings, f.Fitted)
        users = [(name, dataset.fields[name]) for name in dataset.vocabulary_users()[owner]]
        texts = [
            [
                user.columns(name),
                dataset.is_tagged(name),
                *(getattr(user, key, None) for key in ("template", "split", "lowercase", "normalize")),
            ]
            for name, user in users
        ]
        counts = [
            self._add(
                "counts",
                (self._reading(part), texts, unit, settings.special_tokens),
                [],
                split=dataset.training_split,
                field=owner,
                number=number,
                of=len(parts),
                bytes=part.bytes,
            )
            for number, part in enumerate(parts)
        ]
        return self._add(
            "vocabularies", (counts, settings), counts, field=owner, bytes=sum(part.bytes for part in parts)
        )
