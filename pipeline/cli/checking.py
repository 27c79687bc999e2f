"""Commands that judge a dataset."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from pipeline.cli.options import dataset_argument, json_option, open_dataset, open_split, say, say_json, split_option


def _setting(name: str, what: str) -> Any:
    def numbers(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[int]:
        return [click.IntRange(1)(piece, parameter, context) for each in given for piece in each.split(",")]

    return click.option(f"--{name}", multiple=True, metavar="N[,N...]", callback=numbers, help=what)


@click.command()
@click.argument("source", metavar="DATASET_OR_SHAPES")
@split_option
@_setting("max-frames", "Bound on rows x padded length.")
@_setting("batch-size", "A fixed number of rows instead.")
@_setting("max-batch-size", "A cap on rows.")
@_setting("max-joint", "Bound on B x T x (U+1).")
@_setting("pad-to-multiple", "Round widths up.")
@_setting("max-shapes", "At most this many batch shapes.")
@_setting("pack", "Pack into rows of this length, by best fit.")
@json_option
def plan(source: str, split: str | None, as_json: bool, **options: list[int]) -> None:
    """Compare batching settings, without building.

    Takes a built dataset, or an [N] or [N,K] integer array in a .npy or .pt file. Each combination of the values
    given is one row, beside the dataset's own settings and unsorted batches of the same mean size.
    """
    from pipeline.graph.summary import format_size, format_table
    from pipeline.inspection.comparison import compare, subject_of_file, subject_of_split

    is_file = Path(source).is_file() and Path(source).name != "manifest.json"
    subject = subject_of_file(Path(source)) if is_file else subject_of_split(open_split(open_dataset(source), split))
    results = compare(subject, options)
    if as_json:
        return say_json(results)
    joint = ["joint_padding"] if "joint_padding" in results[0] else []
    table = [
        [
            "settings",
            "batches",
            *(f"{name} padding" for name in results[0]["padding"]),
            *["joint"] * len(joint),
            "largest batch",
            "shapes",
            "size",
        ]
    ]
    for each in results:
        paddings = (f"{share:.2%}" for share in [*each["padding"].values(), *map(each.get, joint)])
        table.append(
            [
                each["settings"],
                f"{each['batches']:,}",
                *paddings,
                f"{each['largest_batch']:,}",
                f"{each['shapes']:,}",
                format_size(each["bytes"]),
            ]
        )
    say(format_table(table))
    say(
        f"{each['settings']}: {each['oversize']:,} rows alone break the bound; see batching.oversize."
        for each in results
        if each["oversize"]
    )


@click.command()
@dataset_argument
@click.option("--repair", is_flag=True, help="Build damaged artifacts again.")
@click.option("--all-rows", is_flag=True, help="Tokenize every source row again, not a sample.")
@json_option
def verify(dataset: str, repair: bool, all_rows: bool, as_json: bool) -> None:
    """Check checksums and contents; exit 1 on a fault.

    A sample of the source rows is tokenized again on the reference library, and compared with the stored ids.
    It also warns of examples that are in both train and another split, and of high unk and truncation rates.
    """
    from pipeline.inspection.repair import repair as repair_files
    from pipeline.inspection.verification import verify as run_checks

    with tempfile.TemporaryDirectory() as cache:  # For a remote dataset, cached files would prove nothing.
        folder = open_dataset(dataset, cache_dir=cache)
        repaired = repair_files(folder) if repair else []
        findings = run_checks(folder, all_rows=all_rows)
    if as_json:
        say_json({"ok": not findings.faults, "repaired": repaired, **vars(findings)})
    else:
        kinds = {"Repaired": repaired, "Warning": findings.warnings, "Fault": findings.faults}
        kinds = {"Checked": findings.checked} | kinds
        say(f"{kind}: {line}" for kind, lines in kinds.items() for line in lines)
        say(["`prepad verify --repair` builds damaged files again." if findings.faults else f"{dataset} is sound."])
    sys.exit(bool(findings.faults))
