"""`like`: a dataset takes its vocabularies, classes and statistics from another, which is called its model here."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from pipeline.config import Batching, Dataset, LazyStrategy
from pipeline.errors import ConfigError, DatasetError
from pipeline.fields.collection import TYPES, Fields, field_class
from pipeline.files import file_problem
from pipeline.stages.task import TaskGraph
from pipeline.storage.manifest import MANIFEST, REBUILD, read_manifest
from pipeline.tokenization.settings import Pretrained


def model_folder(like: str, results: str, names: Any = ()) -> Path:
    """`names` are the config's datasets. One that an earlier config has built into `results` is found by name too."""
    folder = Path(os.path.expanduser(like))
    is_named = like in names or (not (folder / MANIFEST).exists() and Path(results, like, MANIFEST).exists())
    return Path(results, like) if is_named else folder


def stored_model(like: str, results: str) -> Dataset:
    try:
        return msgspec.convert(read_manifest(model_folder(like, results)).config, Dataset)
    except DatasetError as error:
        raise ConfigError(f"like: give a dataset of this config, or a built folder on this machine. {error}") from None


def with_settings_of(dataset: Dataset, model: Dataset, *, is_own: bool) -> Dataset:
    """Fill in what the dataset leaves unsaid. `is_own` tells that the model is in the same config."""
    if model.lazy == LazyStrategy.ALL:
        raise ConfigError(f"like: {dataset.like} has lazy: all, so nothing is fitted yet. Give it lazy: process.")
    if dataset.batching == Batching():
        dataset = replace(dataset, batching=model.batching)
    if dataset.fields:
        return replace(dataset, fields={name: _field_like(name, dataset, model) for name in dataset.fields})
    if not is_own and any(given["type"] not in TYPES for given in model.fields.values()):
        raise ConfigError("like: that dataset names code for its field types, which is not run. List `fields` here.")
    if not is_own and model.transform and not dataset.transform:
        problem = f"that dataset was built with the hook {model.transform}, which is not run."
        raise ConfigError(f"like: {problem} Name it under `transform`, or list `fields` here to do without.")
    hook = dataset if dataset.transform else model
    return replace(
        dataset,
        fields=model.fields,
        rename=dataset.rename or model.rename,
        transform=hook.transform,
        transform_files=hook.transform_files,
    )


def _field_like(name: str, dataset: Dataset, model: Dataset) -> dict[str, Any]:
    own, theirs = dataset.fields[name], model.fields.get(name, {})
    kind = field_class(own.get("type"), Path(), f"fields.{name}.type")
    taken = {key: theirs[key] for key in kind.taken_by_like if key in theirs}
    if "tokenizer" in taken and taken["tokenizer"].get("field", name) not in dataset.fields:
        taken["tokenizer"] = model.fields[taken["tokenizer"]["field"]]["tokenizer"]
    return taken | own


def take_from_model(graph: TaskGraph, folder: Path) -> None:
    """Put into the graph what its fields take. Its tasks' keys then hold that."""
    manifest, fields, where = read_manifest(folder), Fields(graph.dataset), f"datasets.{graph.name}"
    models: Mapping[str, Any] = manifest.config["fields"]
    for name, field in fields.items():
        if field.learns and name in manifest.fields:
            try:
                settings = field.settings_like(manifest.fields[name], models[name])
            except ConfigError as error:
                raise ConfigError(f"{where}.fields.{name}: {error}") from None
            if settings is not None:
                field.settings, graph.like[name] = settings, replace(manifest.fields[name], vocabulary=None)
    for owner, users in fields.tokenizer_users.items():
        known = {user.name: info.vocabulary for user in users if (info := manifest.fields.get(user.name))}
        checksums = set()
        for name, vocabulary in known.items():
            if vocabulary is None:
                continue
            own, theirs = users[0].tokenizer, models[models[name]["tokenizer"].get("field", name)]["tokenizer"]
            is_same = msgspec.convert(theirs, type(own) if theirs["kind"] == own.__struct_config__.tag else Any) == own
            if isinstance(own, Pretrained) and not is_same:
                continue
            files = {standard: str(folder / file.path) for standard, file in vocabulary.files_to_run.items()}
            graph.tokenizers.setdefault(owner, files)
            checksums.add(vocabulary.bare_file.checksum)
            if not is_same or len(checksums) > 1:
                raise ConfigError(
                    f"{where}.fields.{name}.tokenizer: this is not the tokenizer that {manifest.name} has for {name}.\n"
                    "Leave it out to use that one, or give the field another name to fit a new one."
                )
            for fault in filter(None, (file_problem(folder, file, read=True) for file in vocabulary.files)):
                raise DatasetError(f"{fault}.\n{REBUILD}")
    if not fields.keys() & manifest.fields.keys():
        problem = f"fields are matched by name, and {manifest.name} has {', '.join(manifest.fields)}."
        raise ConfigError(f"{where}.like: {problem}\nUse those names, and `column` for your own.")
    graph.dataset = fields.spelled_out()
