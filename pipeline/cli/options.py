"""What several commands share."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.errors import printable

if TYPE_CHECKING:
    from pipeline.loading.folders import LocalFolder
    from pipeline.loading.stored_split import StoredSplit

dataset_argument = click.argument("dataset")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
split_option = click.option("--split", help="Default: train, or the first split.")


def open_dataset(dataset: str, **cache: Any) -> "LocalFolder":
    from pipeline.loading.folders import open_folder

    by_name = Path("results", dataset)
    is_built = Path(dataset, "manifest.json").exists()
    return open_folder(by_name if not is_built and by_name.is_dir() else dataset, **cache)


def open_split(folder: "LocalFolder", split: str | None) -> "StoredSplit":
    from pipeline.loading.stored_split import StoredSplit

    return StoredSplit(folder, split)


def say(lines: Iterable[str]) -> None:
    for line in lines:
        click.echo(printable(line, one_line=True))


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=1))  # ASCII, so nothing in it can drive a terminal
