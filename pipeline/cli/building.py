"""Commands that make or remove things."""

import io
import json
import os
import re
import shlex
import sys
from contextlib import redirect_stderr
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import click

from pipeline.cli.options import dataset_argument, json_option, open_dataset, say, say_json
from pipeline.errors import ConfigError, DatasetError, printable


def snakefile() -> Path:
    """Inside the package in a wheel, and beside it in a clone."""
    package = Path(__file__).parents[1]
    return package / "packaged" / "Snakefile" if (package / "packaged").exists() else package.parent / "Snakefile"


def _split_off_configs(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The config files, and the arguments that are Snakemake's."""
    from pipeline.graph.snakemake_adapter import positional_arguments

    arguments = [re.sub("^--configfiles?=", "", each) for each in arguments if not re.fullmatch("--configfiles?", each)]
    configs = [each for each in arguments[:1] if not each.startswith("-")]
    if yaml_files := [each for each in arguments[len(configs) :] if each.lower().endswith((".yaml", ".yml"))]:
        configs += [each for each in positional_arguments(arguments[len(configs) :]) if each in yaml_files]
    rest, profiles = [each for each in arguments if each not in configs], snakefile().parent / "workflow" / "profiles"
    for at, (option, value) in enumerate(pairwise(rest), 1):
        if option in ("--profile", "--workflow-profile") and not Path(value).exists() and (profiles / value).is_dir():
            rest[at] = str(profiles / value)
    return configs or ["config.yaml"], rest


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[CONFIG] [SNAKEMAKE OPTIONS]")
@click.option("--only", multiple=True, metavar="NAME", help="Build this dataset alone. It can be given again.")
@click.option("--verbose", is_flag=True, help="Show Snakemake's own output.")
def build(arguments: tuple[str, ...], only: tuple[str, ...], verbose: bool) -> None:
    """Build the datasets of CONFIG (default: config.yaml).

    Other arguments go to Snakemake: --cores 4, --dry-run, or --workflow-profile slurm for a cluster. All cores are
    used by default.
    """
    from pipeline.graph.workflow import REQUEST, closing_words

    configs, rest = _split_off_configs(list(arguments))
    os.environ[REQUEST] = json.dumps({"files": configs, "only": only, "progress": not verbose})
    has_cores = any(re.match(r"--cores|--jobs|--(workflow-)?profile|-[cj]", argument) for argument in rest)
    sys.argv[1:] = [*(() if has_cores else ("--cores", "all")), "--snakefile", str(snakefile()), *rest]
    hidden = io.StringIO()
    try:
        with redirect_stderr(sys.stderr if verbose else hidden):
            import_module("snakemake.cli").main()
    except SystemExit as ending:
        if ending.code and not verbose and not any(words.startswith("Error") for words in closing_words):
            last_lines = printable("\n".join(hidden.getvalue().splitlines()[-12:]))
            closing_words.append(f"{last_lines}\nSnakemake stopped the build. --verbose shows all that it said.")
        raise


@click.command()
@click.argument("files", nargs=-1, required=True)
@click.option("-o", "--output", default="config.yaml", show_default=True, help="Where to write it; - prints it.")
@click.option("--name", help="The dataset's name. Default: from the files.")
@click.option("--tokenizer", help="A hub name or path. Default: a vocabulary fitted on the data.")
@click.option(
    "--format",
    "file_format",
    help="jsonl, json, csv, tsv, text, fasttext, conll, parquet or arrow. Default: from the contents.",
)
@click.option("--encoding", default="utf-8", show_default=True, help="The files' text encoding.")
@click.option("--quoting", type=click.Choice(["csv", "none"]), help="For a table whose quotes are ambiguous.")
@click.option("--force", is_flag=True, help="Replace an existing config.")
def init(
    files: tuple[str, ...],
    output: str,
    name: str | None,
    tokenizer: str | None,
    file_format: str | None,
    encoding: str,
    quoting: str | None,
    force: bool,
) -> None:
    """Write a commented config for your own FILES, folders or remote addresses.

    Files with train, dev, valid or test in their names become those splits.
    """
    from pipeline.config import Read
    from pipeline.config.parsing import parse
    from pipeline.config.rules import read_problems
    from pipeline.init.chat import TOOL_TEMPLATE
    from pipeline.init.config_writer import config_text
    from pipeline.init.proposal import propose

    if output != "-" and Path(output).exists() and not force:
        raise ConfigError(f"{output} exists.\nGive another name with -o, or replace it with --force.")
    read = parse({"format": file_format, "encoding": encoding, "quoting": quoting}, Read, "read")
    for _, problem in read_problems(read):
        raise ConfigError(problem)
    proposal = propose(list(files), read, tokenizer)
    first = Path(files[0]).absolute()
    generic = len(files) > 1 or re.match(r"train|test|dev|val|manifest|data", first.name.lower())
    name = (
        re.sub(r"[^\w-]+", "_", name or (first.parent.name if generic else first.name.split(".")[0])).strip("_-")[:60]
        or "data"
    )
    template = TOOL_TEMPLATE if output == "-" else Path(output).with_name(f"{name}-{TOOL_TEMPLATE.name}")
    for settings in (settings for settings in proposal.fields.values() if "template" in settings):
        settings["template"] = str(template)
        if not template.exists():
            template.write_bytes(TOOL_TEMPLATE.read_bytes())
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
    from pipeline.graph.build import Build, load_config
    from pipeline.inspection.changes import explain

    answer = explain(Build(load_config(config)))
    if as_json:
        return say_json(answer)
    for name, dataset in answer.items():
        say([f"{name}: {'will be built' if dataset['jobs'] else 'up to date'}"])
        say(f"  because {cause}" for cause in dataset["causes"])
        say(f"  {stage}: {todo} of {total} jobs" for stage, (todo, total) in dataset["jobs"].items())


@click.command()
@click.argument("results", default="results", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-n", "--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@json_option
def prune(results: Path, dry_run: bool, as_json: bool) -> None:
    """Remove artifacts that no current dataset needs.

    RESULTS is the results folder (default: results). What an open loader reads is spared. To drop a whole dataset,
    delete its folder first.
    """
    from pipeline.graph.housekeeping import build_lock, disk_size, remove, unneeded
    from pipeline.graph.summary import format_size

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
    """Copy DATASET to an s3:// or gs:// URL, its manifest last."""
    from pipeline.graph.upload import upload as send

    say([f"Sent {send(open_dataset(dataset).home, url):,} files to {url}."])
