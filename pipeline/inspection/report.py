"""One self-contained HTML page about a dataset. It has no script, and its policy forbids any."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment
from markupsafe import Markup

from pipeline.batching.splits import document_tokens, field_columns
from pipeline.errors import printable
from pipeline.graph.summary import format_size, stored_bytes
from pipeline.inspection import charts
from pipeline.inspection.audit import audit_split
from pipeline.inspection.examples import Decoder, format_example
from pipeline.loading.folders import LocalFolder
from pipeline.loading.stored_split import StoredSplit
from pipeline.ragged import Ragged
from pipeline.storage.derived_keys import DerivedKeys
from pipeline.storage.layout import Layout
from pipeline.storage.shard import Arrays

_AUDITED_SHARDS = 8
_REJECTS_SHOWN = 20


def report_page(folder: LocalFolder) -> str:
    def as_text(value: object) -> object:
        return value if isinstance(value, Markup) else printable(str(value), one_line=True)

    manifest, source = folder.manifest(), Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    splits = (_section(StoredSplit(folder, name, manifest)) for name in manifest.split_names)
    return Environment(autoescape=True, finalize=as_text).from_string(source).render(manifest=manifest, splits=splits)


def _section(stored: StoredSplit) -> dict[str, Any]:
    split, count = stored.split, len(stored.split.shard_batches)
    sampled = range(0, count, -(-count // _AUDITED_SHARDS))
    audit, real = audit_split(stored, shards=sampled), _tokens_by_batch(stored)
    seen = np.isin(stored.shard_of, sampled)
    figures = {
        "rows kept": f"{split.rows_kept:,}",
        "left out": f"{split.rows_left_out:,}",
        "truncated": f"{split.rows_truncated / split.rows_kept:.2%}",
        "batches": f"{split.batches:,}",
        "batch shapes": f"{split.shapes:,}",
        "size": format_size(stored_bytes(split)),
    }
    if split.supervised is not None:
        figures["supervised tokens"] = f"{split.supervised:,} ({split.supervised_share:.1%})"
    figures |= {f"{name}: padding": f"{each.padding:.2%}" for name, each in split.statistics.items()}
    figures |= {f"{name}: unk": f"{unk / max(real[name][seen].sum(), 1):.2%}" for name, unk in audit.unknown.items()}
    classes = [
        (f"Classes of {name}", charts.bars(stored.manifest.fields[name].classes or [], counts))
        for name, counts in audit.class_counts.items()
    ]
    decoder, derived = Decoder(stored), DerivedKeys(split.layout)
    batches = [
        derived.complete(stored.batch(at)) for at in sorted({len(stored) * quarter // 4 for quarter in (1, 2, 3)})
    ]
    return {
        "name": stored.name,
        "figures": figures,
        "audited": len(sampled),
        "shards": count,
        "charts": [*_charts(stored, real), *classes],
        "reasons": Counter(re.sub(r"\d+", "N", rejected.reason) for rejected in stored.rejects()).most_common(10),
        "rejects": list(islice(stored.rejects(), _REJECTS_SHOWN)),
        "sources": split.sources,
        "samples": [
            (_pictures(split.layout, each), format_example(next(decoder.examples(each)), 600)) for each in batches
        ],
    }


def _pictures(layout: Layout, batch: Arrays) -> list[str]:
    """Of the features of its first example."""
    frames = (batch[spec.key][0][batch[str(spec.mask)][0]] for spec in layout.sequences if spec.tail)
    return [charts.features_picture(each.astype(np.float32)) for each in frames if len(each)]


def _tokens_by_batch(stored: StoredSplit) -> dict[str, np.ndarray]:
    plan, layout = stored.plan, stored.split.layout
    lengths = {name: plan.table("shape_info")[:, own[-1]] for name, own in field_columns(layout).items()}
    lengths |= document_tokens(layout, plan.details)
    if layout.packed:
        lengths = dict.fromkeys(lengths, Ragged(plan.packs.values[:, 2], plan.packs.offsets).row_sums())
    return {name: plan.members.with_values(each[plan.members.values]).row_sums() for name, each in lengths.items()}


def _charts(stored: StoredSplit, real: dict[str, np.ndarray]) -> Iterator[tuple[str, str]]:
    layout, index, shapes = stored.split.layout, stored.plan.index, stored.plan.table("shape_info")
    names = [axis.name for axis in layout.planned_axes]
    for column, name in enumerate(names):
        yield f"Lengths of {name}", charts.histogram(shapes[:, column])
    if len(names) > 1:
        yield f"{names[1]} against {names[0]}", charts.scatter(shapes[:, :2], names[0], names[1])
    for spec in layout.sequences:
        places = index.heights * index.widths[:, layout.axis_numbers(spec)].prod(1)
        wasted = 100 * (places - real[spec.field]) / np.maximum(places, 1)
        yield f"Padding of {spec.field} in each batch", charts.by_batch(wasted)
        if spec is layout.sequences[0]:
            arrays = stored.batch(batch := int(np.argsort(wasted)[len(wasted) * 9 // 10]))
            lengths, width = arrays[str(spec.lengths)].ravel()[:1000], arrays[spec.key].shape[len(spec.axes)]
            picture = charts.mask_picture(lengths.astype(np.int64), width, left=spec.left)
            yield f"Mask of batch {batch} (90th percentile of padding)", picture
