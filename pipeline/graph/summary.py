"""The few lines that a build ends with."""

from pathlib import Path

from pipeline.errors import printable
from pipeline.storage.manifest import Manifest, Split

_NOTICES = {
    ("none", "loaded"): "lazy: none always writes shards, so cache: loaded acts as cache: processed.",
    ("process", "none"): "lazy: process needs its tokens, so cache: none acts as cache: loaded.",
}


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def stored_bytes(split: Split) -> int:
    return sum(file.bytes for file in split.shards) + sum(file.bytes for part in split.parts for file in part.files)


def format_table(rows: list[list[str]]) -> list[str]:
    """The first column to the left, the others to the right."""
    from tabulate import tabulate

    return tabulate(rows, tablefmt="plain", disable_numparse=True, colglobalalign="right", colalign=["left"]).split(
        "\n"
    )


def summary(folder: Path | str, manifest: Manifest) -> str:
    lines = [f"{manifest.name}: {folder}/ ({manifest.format}, lazy: {manifest.lazy}, cache: {manifest.cache})"]
    table = [["split", "read", "kept", "left out", "truncated", "batches", "padding", "size"]]
    notes = []
    for name, split in manifest.splits.items():
        counts = (split.rows_read, split.rows_kept, split.rows_left_out, split.rows_truncated, split.batches)
        padding = " / ".join(f"{field.padding:.2%}" for field in split.statistics.values())
        table.append([name, *(f"{count:,}" for count in counts), padding, format_size(stored_bytes(split))])
        if split.supervised is not None:
            notes.append(f"{name}: {split.supervised:,} tokens are supervised, {split.supervised_share:.1%} of all.")
        if split.examples > split.rows_kept:
            notes.append(f"{name}: its rows make {split.examples:,} examples, as windows, turns or speeds.")
        if split.rows_cut:
            notes.append(
                f"{name}: {split.rows_cut:,} rows are longer than pack.length, and go on in further packed rows."
            )
    notes += dict.fromkeys(note for split in manifest.splits.values() for note in split.notes)
    if any(split.rows_left_out for split in manifest.splits.values()):
        notes.append("`prepad rejects` lists the rows left out.")
    notes += filter(None, [_NOTICES.get((manifest.lazy, manifest.cache))])
    body = format_table(table) if manifest.splits else ["Raw files are loaded when a training job opens the dataset."]
    return printable("\n  ".join([*lines, *body, *notes]))
