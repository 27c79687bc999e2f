"""What the two stages that read raw files share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from pipeline.build.part_rows import PartReader
from pipeline.build.recipe import Task
from pipeline.build.survey import hook_file, template_files
from pipeline.build.workspace import Workspace
from pipeline.config.fields import Shared, Tokenized
from pipeline.fields.base import Context
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.pretrained import MODEL


@contextmanager
def open_part(workspace: Workspace, task: Task) -> Iterator[tuple[PartReader, Context]]:
    recipe, root = workspace.recipe, workspace.root
    dataset, part = recipe.dataset, recipe.parts[task.split][task.number]

    @cache
    def encoder_of(owner: str) -> Encoder:
        field = dataset.fields[owner]
        assert isinstance(field, Tokenized) and not isinstance(field.tokenizer, Shared)
        if owner in recipe.tokenizers:
            return Encoder(field.tokenizer, {name: root / path for name, path in recipe.tokenizers[owner].items()})
        fitted = recipe.find("vocabularies", field=owner)[0]
        return Encoder(field.tokenizer, {MODEL: workspace.artifacts.path(fitted.folder) / MODEL})

    folders = [root / Path(source.paths[0]).parent for source in part.sources] if part.rows else []
    context = Context(dataset, root, folders, lambda name: encoder_of(dataset.vocabulary_owner(name)))
    tokenizers = [path for files in recipe.tokenizers.values() for path in files.values()]
    with workspace.reading(
        [*part.paths, *part.linked, *tokenizers, *template_files(dataset), *filter(None, [hook_file(dataset)])]
    ):
        yield PartReader(part, dataset, root, workspace.local_path), context
