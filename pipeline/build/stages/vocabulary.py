"""Make a field's tokenizer ready: count the training split's tokens and fit it, or take in a pretrained one."""

import pyarrow as pa

from pipeline.build.recipe import Task
from pipeline.build.workspace import Workspace
from pipeline.config.fields import Counted, Jieba, Trained, Word
from pipeline.errors import ConfigError
from pipeline.files import write_atomically
from pipeline.readers.rows import Rejection, Rows
from pipeline.tokenization.preparation import made_files, prepare, prepare_for_speed, prepare_word_list
from pipeline.tokenization.pretrained import CONFIG, MODEL
from pipeline.tokenization.spec import SMALL_DATASET, SPEC


def count_tokens(workspace: Workspace, task: Task) -> None:
    from pipeline.build.stages.reading import open_part
    from pipeline.fields.examples import make_field
    from pipeline.tokenization.counting import CountWriter, count_units

    dataset, writer = workspace.recipe.dataset, CountWriter(workspace.artifacts.path(task.folder))
    settings = dataset.tokenizer_of(task.field)
    assert isinstance(settings, Counted | Trained)
    with open_part(workspace, task) as (reader, context):
        fields = [make_field(name, context) for name in dataset.vocabulary_users()[task.field]]

        def count(rows: Rows, _: list[Rejection]) -> list[pa.Table]:
            reader.refuse(rows.bad)
            return [count_units(field.texts(rows), settings) for field in fields]

        for tables in reader.map(count, workspace.threads):
            for table in tables:
                writer.add(table)
            workspace.report(reader.progress)
    writer.flush()
    workspace.artifacts.seal(task.folder, writer.files)


def make_vocabulary(workspace: Workspace, task: Task) -> None:
    recipe, folder = workspace.recipe, workspace.artifacts.path(task.folder)
    for leftover in (MODEL, CONFIG):
        (folder / leftover).unlink(missing_ok=True)
    given = recipe.tokenizers.get(task.field, {})
    if not given:
        write_atomically(folder / MODEL, _fitted(workspace, task))
    files = {name: workspace.root / path for name, path in given.items()} or made_files(folder)
    with workspace.reading(list(given.values())):
        if isinstance(recipe.dataset.tokenizer_of(task.field), Word | Jieba):
            spec = prepare_word_list(files, folder)
        elif given and recipe.bytes >= SMALL_DATASET:
            spec = prepare_for_speed(files, folder)
        else:
            spec = prepare(files, folder)
    workspace.artifacts.seal(task.folder, [*made_files(folder), SPEC])

    from pipeline.build.stages.reading import encoder_key
    from pipeline.tokenization.encoder import Encoder, engines_for

    # The jobs that follow in this process find whatever has been loaded.
    encoder = Encoder(spec, workspace.tokenizer_files(task.field), engines_for(recipe.bytes))
    workspace.encoders[encoder_key(recipe, task)] = encoder


def _fitted(workspace: Workspace, task: Task) -> bytes:
    from pipeline.tokenization.fitting import fit

    artifacts, recipe = workspace.artifacts, workspace.recipe
    settings = recipe.dataset.tokenizer_of(task.field)
    assert isinstance(settings, Counted | Trained)
    folders = [counted.folder for counted in recipe.find("counts", recipe.dataset.training_split, task.field)]
    counts = [artifacts.path(folder) / file.path for folder in folders for file in artifacts.receipt(folder).files]
    try:
        return fit(settings, counts)
    except ConfigError as error:
        raise ConfigError(f"datasets.{recipe.name}.fields.{task.field}.tokenizer: {error}") from None
