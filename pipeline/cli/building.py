"""Commands that make or remove things."""

import gc
import re
import runpy
import shlex
import sys
from pathlib import Path

import click

from pipeline.cli.options import dataset_argument, json_option, open_dataset, say, say_json
from pipeline.errors import ConfigError, DatasetError

_STAGE_NAMES = {
    "counts": "count tokens",
    "vocabularies": "fit vocabularies",
    "tokens": "read and tokenize",
    "shapes": "shape info",
    "plans": "plan batches",
    "shards": "pad and write",
    "published": "publish",
}


def snakefile() -> Path:
    """Inside the package in a wheel, and beside it in a clone."""
    package = Path(__file__).parents[1]
    return package / "packaged" / "Snakefile" if (package / "packaged").exists() else package.parent / "Snakefile"


def snakemake_arguments(config: str, arguments: tuple[str, ...] = ()) -> list[str]:
    chosen = any(re.match(r"--cores|--jobs|--(workflow-)?profile|-[cj]", argument) for argument in arguments)
    options = ["--configfile", config, *(() if chosen else ("--cores", "all")), "--snakefile", str(snakefile())]
    return [*options, *arguments]


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[CONFIG] [SNAKEMAKE OPTIONS]")
def build(arguments: tuple[str, ...]) -> None:
    """Build the datasets of CONFIG (default: config.yaml).

    Other arguments go to Snakemake: --cores 4, --dry-run, or --workflow-profile slurm for a cluster. All cores are
    used by default.
    """
    from pipeline.config.yaml_files import read_yaml

    arguments = tuple(each.removeprefix("--configfile=") for each in arguments)
    named = [
        each
        for at, each in enumerate(arguments)
        if each.lower().endswith((".yaml", ".yml")) or (at == 0 and each[:1] != "-")
    ]
    config = named[0] if named else "config.yaml"
    read_yaml(config)  # Snakemake reads it first, and its own messages come with a traceback.
    profiles = snakefile().parent / "workflow" / "profiles"
    rest = [each for each in arguments if each not in (config, "--configfile")]
    for at, each in enumerate(rest):
        if (
            at
            and rest[at - 1] in ("--profile", "--workflow-profile")
            and not Path(each).exists()
            and (profiles / each).is_dir()
        ):
            rest[at] = str(profiles / each)
    sys.argv[1:] = snakemake_arguments(config, tuple(rest))
    gc.set_threshold(200_000)  # Snakemake would spend a fifth of its start collecting what it has just imported.
    runpy.run_module("snakemake", run_name="__main__", alter_sys=True)


@click.command()
@click.argument("files", nargs=-1, required=True)
@click.option("-o", "--output", default="config.yaml", show_default=True, help="Where to write it; - prints it.")
@click.option("--name", help="The dataset's name. Default: from the files.")
@click.option("--tokenizer", help="A hub name or path. Default: a vocabulary fitted on the data.")
@click.option("--encoding", default="utf-8", show_default=True, help="The files' text encoding.")
@click.option("--quoting", type=click.Choice(["csv", "none"]), help="For a table whose quotes are ambiguous.")
@click.option("--force", is_flag=True, help="Replace an existing config.")
def init(
    files: tuple[str, ...],
    output: str,
    name: str | None,
    tokenizer: str | None,
    encoding: str,
    quoting: str | None,
    force: bool,
) -> None:
    """Write a commented config for your own FILES.

    Files with train, dev, valid or test in their names become those splits.
    """
    from pipeline.config import Read
    from pipeline.config.parsing import parse
    from pipeline.config.rules import read_problems
    from pipeline.inspection.config_writer import config_text
    from pipeline.inspection.proposal import propose

    if output != "-" and Path(output).exists() and not force:
        raise ConfigError(f"{output} exists.\nGive another name with -o, or replace it with --force.")
    read = parse({"encoding": encoding, "quoting": quoting}, Read, "read")
    for _, problem in read_problems(read):
        raise ConfigError(problem)
    proposal = propose(list(files), read, tokenizer)
    first = Path(files[0]).absolute()
    generic = len(files) > 1 or re.match(r"train|test|dev|val|manifest|data", first.name.lower())
    name = (
        re.sub(r"[^\w-]+", "_", name or (first.parent.name if generic else first.name.split(".")[0])).strip("_-")[:60]
        or "data"
    )
    text = config_text(name, proposal)
    click.echo(text, nl=False)
    if output != "-":
        Path(output).write_text(text, encoding="utf-8")
        command = "prepad build" if output == "config.yaml" else f"prepad build {shlex.quote(output)}"
        say(["", f"Written to {output}. Check the fields, then run: {command}"])


@click.command()
@click.argument("config", default="config.yaml")
@json_option
def why(config: str, as_json: bool) -> None:
    """Say what the next build of CONFIG will redo, and why."""
    from pipeline.build.schedule import Schedule
    from pipeline.config.yaml_files import load_config
    from pipeline.inspection.changes import explain

    answer = explain(Schedule(load_config(config)).survey())
    if as_json:
        return say_json(answer)
    for name, dataset in answer.items():
        say([f"{name}: {'will be built' if dataset['jobs'] else 'up to date'}"])
        say(f"  because {cause}" for cause in dataset["causes"])
        say(f"  {_STAGE_NAMES[stage]}: {todo} of {total} jobs" for stage, (todo, total) in dataset["jobs"].items())


@click.command()
@click.argument("results", default="results", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-n", "--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@json_option
def prune(results: Path, dry_run: bool, as_json: bool) -> None:
    """Remove artifacts that no current dataset needs.

    RESULTS is the results folder (default: results). What an open loader reads is spared. To drop a whole dataset,
    delete its folder first.
    """
    from pipeline.build.housekeeping import build_lock, disk_size, remove, unneeded
    from pipeline.build.summary import format_size

    if (results / "manifest.json").exists():
        raise ConfigError(f"{results} is one dataset.\nName the folder that holds it: datasets share artifacts.")
    lock = build_lock(results)
    if not lock.try_acquire():
        raise DatasetError(f"A build is running in {results}/.\nPrune when it has finished.")
    paths = unneeded(results)
    size = disk_size(paths)
    for path in () if dry_run else paths:
        remove(path)
    if as_json:
        return say_json({"removed": not dry_run, "bytes": size, "paths": list(map(str, paths))})
    say(map(str, paths if dry_run else ()))
    say([f"{'Would free' if dry_run else 'Freed'} {format_size(size)} in {len(paths):,} artifacts."])


@click.command()
@dataset_argument
@click.argument("url")
def upload(dataset: str, url: str) -> None:
    """Copy DATASET to an s3:// URL, its manifest last."""
    from pipeline.build.upload import upload as send

    say([f"Sent {send(open_dataset(dataset).home, url):,} files to {url}."])
