"""What the two stages that read raw files share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.build.part_rows import PartReader
from pipeline.build.recipe import Recipe, Task
from pipeline.build.workspace import Workspace
from pipeline.config.fields import Shared, Tokenized
from pipeline.fields.base import Context
from pipeline.files import content_key
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.pretrained import MODEL


def _encoder_key(recipe: Recipe, owner: str) -> str:
    files = {name: (path, recipe.digests[path]) for name, path in recipe.tokenizers.get(owner, {}).items()}
    fitted = [task.folder for task in recipe.find("vocabularies", field=owner)]
    return content_key(getattr(recipe.dataset.fields[owner], "tokenizer", None), files, fitted)


def _encoder(workspace: Workspace, owner: str) -> Encoder:
    recipe, field = workspace.recipe, workspace.recipe.dataset.fields[owner]
    assert isinstance(field, Tokenized) and not isinstance(field.tokenizer, Shared)
    if owner in recipe.tokenizers:
        return Encoder(field.tokenizer, {name: workspace.root / at for name, at in recipe.tokenizers[owner].items()})
    fitted = recipe.find("vocabularies", field=owner)[0]
    return Encoder(field.tokenizer, {MODEL: workspace.artifacts.path(fitted.folder) / MODEL})


@contextmanager
def open_part(workspace: Workspace, task: Task) -> Iterator[tuple[PartReader, Context]]:
    recipe, root = workspace.recipe, workspace.root
    dataset, part = recipe.dataset, recipe.parts[task.split][task.number]

    keys = {owner: _encoder_key(recipe, owner) for owner in dataset.vocabulary_users()}
    for unused in workspace.encoders.keys() - keys.values():
        del workspace.encoders[unused]

    def encoder_for(name: str) -> Encoder:
        owner = dataset.vocabulary_owner(name)
        if keys[owner] not in workspace.encoders:
            workspace.encoders[keys[owner]] = _encoder(workspace, owner)
        encoder: Encoder = workspace.encoders[keys[owner]]
        return encoder

    folders = [root / Path(source.paths[0]).parent for source in part.sources] if part.rows else []
    context = Context(dataset, root, folders, encoder_for)
    tokenizers = [path for files in recipe.tokenizers.values() for path in files.values()]
    with workspace.reading(
        [*part.paths, *part.linked, *tokenizers, *dataset.template_files, *(dataset.hook or ())[:1]]
    ):
        yield PartReader(part, dataset, root, workspace.local_path), context
