"""One self-contained HTML page about a dataset. It has no script, and its policy forbids any."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from pipeline.build.split_planning import document_tokens, field_columns
from pipeline.build.summary import format_size, stored_bytes
from pipeline.inspection import charts
from pipeline.inspection.audit import audit_split
from pipeline.inspection.charts import text
from pipeline.inspection.examples import Decoder, format_example
from pipeline.loading.folders import LocalFolder
from pipeline.loading.stored_split import StoredSplit
from pipeline.ragged import Ragged
from pipeline.shards.serving import Server
from pipeline.shards.stored_plan import HEIGHT, WIDTHS

_AUDITED_SHARDS = 8
_REJECTS_SHOWN = 20
_STYLE = """
:root{color-scheme:light dark;--ink:#1f2933;--soft:#61707d;--line:#dde3e8;--card:#f6f8fa;--data:#2f6fb3;--pad:#f0a35e}
@media(prefers-color-scheme:dark){:root{--ink:#e4e9ed;--soft:#9aa7b2;--line:#34404a;--card:#1b2229;--data:#6aa7e8}}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);max-width:1380px;margin:24px auto;padding:0 24px}
h1{margin:0}h2{margin:28px 0 8px;border-bottom:1px solid var(--line)}p,dt{color:var(--soft);margin:4px 0}
dl{display:flex;flex-wrap:wrap;gap:10px;margin:12px 0}dl div{background:var(--card);padding:6px 14px;border-radius:6px}
dt{font-size:12px;margin:0}dd{margin:0;font-size:19px;font-weight:600}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(390px,100%),1fr));gap:14px}
figure{margin:0}figcaption{font-weight:600}svg text{font-size:10px;fill:var(--soft)}
.grid{stroke:var(--line)}.data{fill:var(--data)}.padding{fill:var(--pad)}
pre{background:var(--card);padding:10px;border-radius:6px;white-space:pre-wrap;overflow-wrap:anywhere;font-size:13px}
td,th{text-align:left;padding:2px 16px 2px 0;vertical-align:top;overflow-wrap:anywhere}
"""


def report_page(folder: LocalFolder) -> str:
    manifest = folder.manifest()
    sections = (piece for name in manifest.split_names for piece in _section(StoredSplit(folder, name, manifest)))
    fields = ", ".join(f"{name} ({settings['type']})" for name, settings in manifest.config["fields"].items())
    strategy = f"{manifest.format} shards, lazy: {manifest.lazy}, cache: {manifest.cache}"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{text(manifest.name)}: prepad report</title><style>{_STYLE}</style><h1>{text(manifest.name)}</h1>"
        f"<p>{text(fields)}; {text(strategy)}</p>" + "\n".join(sections) + "</html>\n"
    )


def _section(stored: StoredSplit) -> Iterator[str]:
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
    figures |= {f"{name}: padding": f"{each.padding:.2%}" for name, each in split.statistics.items()}
    figures |= {
        f"{name}: unk": f"{unknown / max(real[name][seen].sum(), 1):.2%}" for name, unknown in audit.unknown.items()
    }
    yield f"<h2>{text(stored.name)}</h2><dl>"
    yield "".join(f"<div><dt>{text(label)}</dt><dd>{value}</dd></div>" for label, value in figures.items()) + "</dl>"
    if len(sampled) < count:
        yield f"<p>Unk rates and class counts are from {len(sampled)} of the {count} shards.</p>"
    yield '<div class="charts">'
    yield from _charts(stored, real)
    for name, counts in audit.class_counts.items():
        yield charts.bars(f"Classes of {name}", stored.manifest.fields[name].classes or [], counts)
    yield "</div>"
    yield from _rejects(stored)
    yield "<h3>Samples</h3>"
    decoder, server = Decoder(stored), Server(split.layout)
    for batch in sorted({len(stored) * quarter // 4 for quarter in (1, 2, 3)}):
        example = next(decoder.examples(server.complete(stored.batch(batch))))
        yield "<pre>" + "\n".join(map(text, format_example(example, 600))) + "</pre>"


def _tokens_by_batch(stored: StoredSplit) -> dict[str, np.ndarray]:
    plan, layout = stored.plan, stored.split.layout
    lengths = {name: plan.table("shape_info")[:, own[-1]] for name, own in field_columns(layout).items()}
    lengths |= document_tokens(layout, plan.table("details"))
    if layout.packed:
        lengths = dict.fromkeys(lengths, Ragged(plan.packs.values[:, 2], plan.packs.offsets).row_sums())
    return {name: plan.members.with_values(each[plan.members.values]).row_sums() for name, each in lengths.items()}


def _charts(stored: StoredSplit, real: dict[str, np.ndarray]) -> Iterator[str]:
    layout, index, shapes = stored.split.layout, stored.plan.index, stored.plan.table("shape_info")
    names = [axis.name for axis in layout.planned_axes]
    for column, name in enumerate(names):
        yield charts.histogram(f"Lengths of {name}", shapes[:, column], "length")
    if len(names) > 1:
        yield charts.scatter(f"{names[1]} against {names[0]}", shapes[:, :2], names[0], names[1])
    for spec in layout.sequences:
        places = index[:, HEIGHT] * index[:, WIDTHS:][:, layout.axis_numbers(spec)].prod(1)
        wasted = 100 * (places - real[spec.field]) / np.maximum(places, 1)
        yield charts.series(f"Padding of {spec.field} in each batch", wasted, "batch, as stored", "%")
        if spec is layout.sequences[0]:
            batch = int(np.argsort(wasted)[len(wasted) * 9 // 10])
            arrays = stored.batch(batch)
            lengths, width = arrays[str(spec.lengths)].ravel()[:1000], arrays[spec.key].shape[len(spec.axes)]
            yield charts.mask_picture(
                f"Mask of batch {batch} (90th percentile of padding)", lengths, width, left=spec.left
            )


def _table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{cell}</th>' for cell in head)}</tr>{body}</table>"


def _rejects(stored: StoredSplit) -> Iterator[str]:
    if not stored.split.rows_left_out:
        return
    kinds = Counter(re.sub(r"\d+", "N", rejected.reason) for rejected in stored.rejects())
    yield "<h3>Rows left out</h3>" + _table(("rows", "reason"), ((f"{n:,}", kind) for kind, n in kinds.most_common(10)))
    first = islice(stored.rejects(), _REJECTS_SHOWN)
    yield _table(
        ("first at", "reason"), ((f"{stored.split.sources[each.file]}:{each.line}", each.reason) for each in first)
    )
