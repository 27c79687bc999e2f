"""What the two stages that read raw files share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.build.part_rows import PartReader
from pipeline.build.recipe import Recipe, Task
from pipeline.build.workspace import Workspace
from pipeline.fields.base import Context
from pipeline.tokenization.encoder import Encoder, engines_for
from pipeline.tokenization.spec import read_spec


def encoder_key(recipe: Recipe, task: Task) -> str:
    """For the task that makes a vocabulary. A loaded encoder holds the paths of its files, and its list of engines."""
    return f"{task.folder} {recipe.tokenizers.get(task.field)} {len(engines_for(recipe.bytes))}"


@contextmanager
def open_part(workspace: Workspace, task: Task) -> Iterator[tuple[PartReader, Context]]:
    recipe, root = workspace.recipe, workspace.root
    dataset, part = recipe.dataset, recipe.parts[task.split][task.number]
    makers = {owner: recipe.find("vocabularies", field=owner)[0] for owner in dataset.vocabulary_users()}
    keys = {owner: encoder_key(recipe, maker) for owner, maker in makers.items()}
    for unused in workspace.encoders.keys() - keys.values():
        del workspace.encoders[unused]

    def encoder_for(name: str) -> Encoder:
        owner = dataset.vocabulary_owner(name)
        if keys[owner] not in workspace.encoders:
            files = workspace.tokenizer_files(owner)
            spec = read_spec(workspace.artifacts.path(makers[owner].folder), files)
            workspace.encoders[keys[owner]] = Encoder(spec, files, engines_for(recipe.bytes))
        encoder: Encoder = workspace.encoders[keys[owner]]
        return encoder

    folders = [root / Path(source.paths[0]).parent for source in part.sources] if part.rows else []
    context = Context(dataset, root, folders, encoder_for)
    tokenizers = [path for files in recipe.tokenizers.values() for path in files.values()]
    with workspace.reading(
        [*part.paths, *part.linked, *tokenizers, *dataset.template_files, *(dataset.hook or ())[:1]]
    ):
        yield PartReader(part, dataset, root, workspace.local_path), context
