"""Gather what a dataset needs into its folder, and replace its manifest."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from pipeline.build.recipe import Task
from pipeline.build.stage_info import ShapesInfo
from pipeline.build.workspace import Workspace
from pipeline.config import CacheStrategy, LazyStrategy
from pipeline.config.fields import Fitted, Prose
from pipeline.files import (
    TEMPORARY_SUFFIX,
    StoredFile,
    atomic_writer,
    content_key,
    describe_file,
    file_fault,
    replacing,
    write_atomically,
)
from pipeline.layout import FITTED
from pipeline.shards.manifest import MANIFEST, FieldInfo, Manifest, Split, TokenPart
from pipeline.tokenization.pretrained import MODEL


def publish(workspace: Workspace, task: Task) -> None:
    recipe, dataset = workspace.recipe, workspace.recipe.dataset
    home = workspace.artifacts.path(recipe.name)
    for pattern in ("", "recipes/", "tokens/*/", "tokenizers/*/"):
        for leftover in home.glob(f"{pattern}.*{TEMPORARY_SUFFIX}"):
            leftover.unlink(missing_ok=True)
    manifest = Manifest(
        name=recipe.name,
        key=recipe.key,
        format=dataset.shards.format,
        lazy=dataset.lazy,
        cache=dataset.cache,
        rename=dataset.rename,
        config=msgspec.to_builtins(dataset),
        recipe=describe_file(home, recipe.path.split("/", 1)[1]),
    )
    if dataset.lazy != LazyStrategy.ALL:
        manifest = with_splits(workspace, manifest, recipe.parts)
    with atomic_writer(home / MANIFEST) as file:
        file.write(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    files = [describe_file(home, MANIFEST), *manifest.files()]
    workspace.artifacts.seal(task.folder, [file.under("../..") for file in files])


def with_splits(workspace: Workspace, manifest: Manifest, names: Iterable[str]) -> Manifest:
    """Describe splits that are planned. Under `lazy: all`, the loader does this on first use."""
    splits = {name: _split(workspace, name) for name in names}
    fields = workspace.artifacts.info(workspace.recipe.find("shapes", next(iter(splits)))[0].folder, ShapesInfo).fields
    return replace(
        manifest, splits=splits, fields={name: _field(workspace, name, info) for name, info in fields.items()}
    )


def _own_files(workspace: Workspace, folder: str) -> list[StoredFile]:
    return [file.under(folder.split("/", 1)[1]) for file in workspace.artifacts.receipt(folder).files]


def _split(workspace: Workspace, name: str) -> Split:
    recipe, artifacts, dataset = workspace.recipe, workspace.artifacts, workspace.recipe.dataset
    shapes, plan = recipe.find("shapes", name)[0], recipe.find("plans", name)[0]
    split = artifacts.info(plan.folder, Split)
    split.sources = workspace.source_names(name)
    split.tables = {Path(file.path).stem: file for file in _own_files(workspace, shapes.folder)}
    for file in _own_files(workspace, plan.folder):
        split.tables[Path(file.path).stem.replace("rejects", "oversize")] = file
    split.shards = [file for writer in recipe.find("shards", name) for file in _own_files(workspace, writer.folder)]
    if dataset.lazy != LazyStrategy.NONE:
        split.parts = [_linked(workspace, part) for part in artifacts.info(shapes.folder, ShapesInfo).parts]
        if dataset.cache == CacheStrategy.PROCESSED:
            split.first_use = f"shards/{first_use_key(plan, dataset.shards.format)}"
    return split


def first_use_key(plan: Task, shard_format: str) -> str:
    return content_key(plan.key, shard_format)


def _linked(workspace: Workspace, part: TokenPart) -> TokenPart:
    """A second name for the tokens, inside the dataset's folder, so that a copy of the folder is complete."""
    artifacts, home = workspace.artifacts, workspace.artifacts.path(workspace.recipe.name)
    files = [file for file in _own_files(workspace, part.folder) if file.path.endswith((".values", ".offsets"))]
    for file in files:
        source, target = artifacts.path(part.folder) / Path(file.path).name, home / file.path
        if not (target.exists() and (target.samefile(source) or not file_fault(home, file, read=True))):
            with replacing(target) as temporary:
                try:
                    os.link(source, temporary)
                except OSError:  # Some file systems have no hard links.
                    shutil.copyfile(source, temporary)
    return replace(part, folder=part.folder.split("/", 1)[1], files=files)


def _field(workspace: Workspace, name: str, info: FieldInfo) -> FieldInfo:
    if info.vocabulary is None:
        return info
    recipe, settings, field = (
        workspace.recipe,
        workspace.recipe.dataset.tokenizer_of(name),
        workspace.recipe.dataset.fields[name],
    )
    owner, home = recipe.dataset.vocabulary_owner(name), workspace.artifacts.path(recipe.name)
    with workspace.reading(list(recipe.tokenizers.get(owner, {}).values())):
        contents = {standard: path.read_bytes() for standard, path in workspace.tokenizer_files(owner).items()}
    if isinstance(settings, Fitted) and isinstance(field, Prose):
        from pipeline.tokenization.saving import tokenizer_of_field

        contents = {MODEL: tokenizer_of_field(contents[MODEL], settings, field), FITTED: contents[MODEL]}
    digests = {standard: xxhash.xxh3_128_hexdigest(content) for standard, content in contents.items()}
    folder, files = f"tokenizers/{content_key(list(digests.values()))}", []
    for standard, content in contents.items():
        files.append(StoredFile(f"{folder}/{standard}", len(content), digests[standard]))
        if file_fault(home, files[-1], read=True):
            write_atomically(home / files[-1].path, content)
    return replace(info, vocabulary=replace(info.vocabulary, files=files))
