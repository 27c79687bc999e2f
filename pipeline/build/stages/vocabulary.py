"""Count the tokens of each part of the training split, then fit a vocabulary on the sums."""

import pyarrow as pa

from pipeline.build.recipe import Task
from pipeline.build.workspace import Workspace
from pipeline.config.fields import Counted, Jieba, Tokenized, Trained, Word
from pipeline.errors import ConfigError
from pipeline.files import write_atomically
from pipeline.readers.rows import Rejection, Rows
from pipeline.tokenization.counting import CountWriter, count_units
from pipeline.tokenization.pretrained import MODEL


def _settings(workspace: Workspace, task: Task) -> Counted | Trained:
    field = workspace.recipe.dataset.fields[task.field]
    assert isinstance(field, Tokenized) and isinstance(field.tokenizer, Counted | Trained)
    return field.tokenizer


def count_tokens(workspace: Workspace, task: Task) -> None:
    from pipeline.build.stages.reading import open_part
    from pipeline.fields.examples import make_field

    dataset, settings = workspace.recipe.dataset, _settings(workspace, task)
    writer = CountWriter(workspace.artifacts.path(task.folder))
    with open_part(workspace, task) as (reader, context):
        fields = [make_field(name, context) for name in dataset.vocabulary_users()[task.field]]
        # Words that carry tags are segmented already.
        as_words = Word(lowercase=settings.lowercase)
        units = [
            as_words if isinstance(settings, Jieba) and dataset.is_tagged(field.name) else settings for field in fields
        ]

        def count(rows: Rows, _: list[Rejection]) -> list[pa.Table]:
            reader.refuse(rows.bad)
            return [count_units(field.texts(rows), unit) for field, unit in zip(fields, units, strict=True)]

        for tables in reader.map(count, workspace.threads):
            for table in tables:
                writer.add(table)
            workspace.report(reader.progress)
    writer.flush()
    workspace.artifacts.seal(task.folder, writer.files)


def fit_vocabulary(workspace: Workspace, task: Task) -> None:
    from pipeline.tokenization.fitting import fit

    artifacts, recipe = workspace.artifacts, workspace.recipe
    folders = [counted.folder for counted in recipe.find("counts", recipe.dataset.training_split, task.field)]
    counts = [artifacts.path(folder) / file.path for folder in folders for file in artifacts.receipt(folder).files]
    try:
        tokenizer = fit(_settings(workspace, task), counts)
    except ConfigError as error:
        raise ConfigError(f"datasets.{recipe.name}.fields.{task.field}.tokenizer: {error}") from None
    write_atomically(artifacts.path(task.folder) / MODEL, tokenizer)
    artifacts.seal(task.folder, [MODEL])
