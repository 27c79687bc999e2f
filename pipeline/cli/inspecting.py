"""Commands that show what a dataset holds."""

from collections.abc import Iterator
from itertools import islice, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.options import dataset_argument, json_option, open_dataset, open_split, say, say_json, split_option
from pipeline.errors import ConfigError, listed, printable

if TYPE_CHECKING:
    from pipeline.storage.manifest import Manifest

_COUNT = click.IntRange(0)


@click.command()
@dataset_argument
@json_option
def info(dataset: str, as_json: bool) -> None:
    """Show splits, fields, shapes, padding and sizes."""
    import msgspec

    from pipeline.graph.summary import stored_bytes, summary

    manifest = open_dataset(dataset).manifest()
    if not as_json:
        return say([*summary(dataset.rstrip("/"), manifest).split("\n"), *_details(manifest)])
    described = msgspec.to_builtins(manifest)
    for name, split in manifest.splits.items():
        described["splits"][name]["bytes"] = stored_bytes(split)
    say_json(described)


def _details(manifest: "Manifest") -> Iterator[str]:
    outputs = dict.fromkeys(output for split in manifest.splits.values() for output in split.layout.outputs)
    for name, field in manifest.fields.items():
        words = field.vocabulary
        about = f", vocabulary of {words.size:,}, pad id {words.pad_id}" if words else ""
        about += f", {len(field.classes):,} classes: {listed(field.classes, 8)}" if field.classes else ""
        yield from ("", f"{name} ({field.type}){about}")
        yield "  keys: " + ", ".join(manifest.rename.get(each.key, each.key) for each in outputs if each.field == name)
        for split_name, split in manifest.splits.items():
            spec = next((spec for spec in (*split.layout.sequences, *split.layout.arrays) if spec.field == name), None)
            if spec is None:
                yield f"  {split_name}: {'[B] strings' if name in split.layout.strings else 'absent'}"
                continue
            shape = ", ".join(["B", *("TS"[len(spec.axes) - 1] + "L")[: len(spec.axes)], *map(str, spec.tail)])
            sizes = ""
            if each := split.statistics.get(name):
                sizes = f"; {each.tokens:,} {'frames' if spec.tail else 'tokens'}, longest {each.longest:,}, "
                sizes += f"largest batch {each.largest_batch:,}"
            yield f"  {split_name}: [{shape}] stored as {spec.dtype}{sizes}"
    if outputs:
        yield from ("", "other keys: " + ", ".join(manifest.rename.get(e.key, e.key) for e in outputs if not e.field))
    for name, split in manifest.splits.items():
        counts = f"{split.examples:,} examples, {split.shapes:,} batch shapes, {len(split.shards):,} shards"
        yield f"{name}: {counts}, from {listed(split.sources, 3)}"


@click.command()
@dataset_argument
@split_option
@click.option("--batch", type=_COUNT, help="A stored batch, by number. The default is batch 0.")
@click.option("--row", type=_COUNT, help="One example, by its `row`.")
@click.option("--at", metavar="FILE:LINE", help="One example, by where it comes from.")
@click.option("--step", type=_COUNT, help="The batch that a loader served at this step of an epoch, from 0.")
@click.option("--epoch", type=_COUNT, default=0, help="With --step.")
@click.option("--rank", type=_COUNT, default=0, help="With --step.")
@click.option("--world-size", type=click.IntRange(1), default=1, help="With --step.")
@click.option("--accumulate", type=click.IntRange(1), default=1, help="With --step, which counts single batches.")
@click.option("--seed", type=int, default=0, help="With --step: the loader's seed.")
@click.option("--shuffle/--no-shuffle", default=None, help="With --step. Default: as the loader.")
@click.option("--regroup", is_flag=True, help="With --step.")
@click.option("--cache-gb", type=float, help="With --step, for an s3:// dataset: the loader's cache_gb.")
@click.option("-n", "--limit", type=_COUNT, default=5, show_default=True, help="Examples to show; 0 for all.")
@click.option("--full", is_flag=True, help="Do not shorten long texts.")
@json_option
def show(
    dataset: str,
    split: str | None,
    batch: int | None,
    row: int | None,
    at: str | None,
    step: int | None,
    epoch: int,
    rank: int,
    world_size: int,
    cache_gb: float | None,
    limit: int,
    full: bool,
    as_json: bool,
    **order: Any,
) -> None:
    """Show a batch or an example as the model gets it.

    Supervised tokens are green and stand between ⟦ and ⟧, and each segment of a packed row starts with its own line.
    """
    import numpy as np

    from pipeline.inspection.examples import Decoder, format_example
    from pipeline.inspection.finding import batches_with_row, rows_from
    from pipeline.inspection.source_lines import source_line
    from pipeline.loading.steps import Steps
    from pipeline.storage.derived_keys import DerivedKeys

    if sum(choice is not None for choice in (batch, row, at, step)) > 1:
        raise click.UsageError("Give one of --batch, --row, --at and --step.")
    if step is None and (epoch or rank or order["regroup"] or world_size > 1):
        raise click.UsageError("--epoch, --rank, --world-size and --regroup need --step.")
    file, _, line = (at or "").rpartition(":")
    if at and not (file and line.isdecimal()):
        raise click.UsageError("--at takes FILE:LINE, such as train.csv:12.")
    folder = open_dataset(dataset, **({"cache_gb": cache_gb} if cache_gb else {}))
    rows = None if row is None else np.array([row])
    stored, rows = rows_from(folder, split, file, int(line)) if at else (open_split(folder, split), rows)
    steps = Steps(stored, **order)
    if rank >= world_size:
        raise click.UsageError("--rank runs from 0 to one less than --world-size.")
    if rows is not None:
        chosen = [steps.alone(number) for number in batches_with_row(stored, rows)]
        if not chosen:
            last = len(stored.plan.table("origins")) - 1
            raise ConfigError(f"No batch of {stored.name} has row {rows[0]}. Rows run from 0 to {last}.")
    else:
        table = steps.table(epoch, world_size) if step is not None else np.arange(len(stored))
        if (number := step or batch or 0) >= len(table):
            raise ConfigError(
                f"{'Batches' if step is None else 'Steps'} of {stored.name} run from 0 to {len(table) - 1}."
            )
        chosen = [steps.alone(number) if step is None else steps.step(table, number, epoch, rank)]
    shown: list[dict[str, Any]] = []
    derived = DerivedKeys(stored.split.layout)
    for each in chosen:
        arrays = derived.complete(stored.batch(each.batch, each.slots))
        arrays = derived.as_filler(arrays) if each.is_filler else arrays
        examples = list(islice(Decoder(stored).examples(arrays, rows), limit or None))
        for example in examples if rows is not None else ():
            example["source"] = source_line(folder, stored.manifest, example["file"], example["line"])
        shapes = {stored.manifest.rename.get(key, key): list(array.shape) for key, array in arrays.items()}
        shown.append(
            {
                "split": stored.name,
                "batch": each.batch,
                "is_filler": each.is_filler,
                "size": each.examples,
                "shapes": shapes,
                "examples": examples,
            }
        )
    if as_json:
        for example in (example for entry in shown for example in entry["examples"]):
            example["lines"] = list(map(str, example["lines"]))
        return say_json(shown)
    for entry in shown:
        say([f"{stored.name}, batch {entry['batch']}{' (as filler)' * entry['is_filler']}: {entry['size']:,} examples"])
        say([", ".join(f"{key} {shape}" for key, shape in entry["shapes"].items())])
        for example in entry["examples"]:
            click.echo()
            for passage in format_example(example, 10**9 if full else 600):
                click.echo("".join(starmap(_coloured, passage.stretches)))


def _coloured(text: str, has_loss: bool) -> str:
    """click drops the colour where the output is no terminal."""
    text = printable(text, one_line=True)
    return click.style(f"⟦{text}⟧", fg="green") if has_loss else text


@click.command()
@dataset_argument
@click.option("--split", help="Default: all splits.")
@json_option
def rejects(dataset: str, split: str | None, as_json: bool) -> None:
    """List each row that was left out, and why."""
    folder = open_dataset(dataset)
    found = [
        {"split": stored.name, "file": stored.split.sources[each.file], "line": each.line, "reason": each.reason}
        for stored in (open_split(folder, name) for name in ([split] if split else folder.manifest().split_names))
        for each in sorted(stored.rejects(), key=lambda rejected: (rejected.file, rejected.line))
    ]
    if as_json:
        return say_json(found)
    say(["{file}:{line}: {reason} ({split})".format_map(each) for each in found] or ["No row was left out."])


@click.command()
@dataset_argument
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Default: <name>-report.html.")
def report(dataset: str, output: Path | None) -> None:
    """Write one self-contained HTML page with plots and samples."""
    from pipeline.files import write_atomically
    from pipeline.inspection.report import report_page

    folder = open_dataset(dataset)
    output = output or Path(f"{Path(folder.manifest().name).name}-report.html")
    write_atomically(output, report_page(folder).encode())
    say([f"Written to {output}."])
