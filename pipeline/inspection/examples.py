"""A stored batch as plain data that a person can read: tokens, classes, masks and origins."""

from collections.abc import Iterator
from functools import cache
from itertools import groupby
from typing import Any

import numpy as np

from pipeline.layout import IGNORED, ArraySpec
from pipeline.loading.stored_split import StoredSplit
from pipeline.shards.shard import Arrays
from pipeline.tokenization.reference import Reference, open_reference

SUPERVISED_MARKS = "⟦", "⟧"


class Decoder:
    def __init__(self, stored: StoredSplit) -> None:
        self._stored, self._layout, self._fields = stored, stored.split.layout, stored.manifest.fields
        self._reference = cache(self._open)

    def _open(self, field: str) -> Reference:
        vocabulary = self._fields[field].vocabulary
        assert vocabulary is not None
        return open_reference(self._stored.folder.path(vocabulary.bare_file))

    def examples(self, batch: Arrays, only: np.ndarray | None = None) -> Iterator[dict[str, Any]]:
        """One entry for each row of a served batch or, if it is packed, for each segment."""
        for position, rows in enumerate(batch["row"].reshape(len(batch["row"]), -1).tolist()):
            own = {key: array[position] for key, array in batch.items() if key != "cu_seqlens"}
            for segment, (row, origin) in enumerate(zip(rows, self._stored.origins(rows), strict=True), 1):
                if segment > 1 and origin is None:
                    break
                if only is not None and row not in only:
                    continue
                entry = {"position": position, "row": row, "file": origin and origin[0], "line": origin and origin[1]}
                part = own["segment_ids"] == segment if self._layout.packed else None
                fields = {
                    spec.field: self._field(spec, own, part)
                    for spec in self._layout.arrays
                    if spec.mask or spec.key == spec.field
                }
                yield entry | ({"segment": segment} if self._layout.packed else {}) | {"fields": fields}

    def _field(self, spec: ArraySpec, own: Arrays, part: np.ndarray | None) -> dict[str, Any]:
        values, classes = own[spec.key], self._fields[spec.field].classes or []
        if spec.meaning == "multi_hot":
            return {"classes": [classes[number] for number in np.flatnonzero(values)]}
        if spec.meaning == "class":
            axis = spec.axes[0] if spec.axes else ""
            if axis:
                of = axis.removesuffix(".words")
                values = values[own[f"{of}_mask"]] if axis in self._fields else values[: own[f"{of}_word_lengths"]]
            names = [None if number == IGNORED else classes[number] for number in np.ravel(values).tolist()]
            return {"tags": names, "of": axis} if axis else {"class": names[0]}
        if spec.mask is None:
            return {"value": values.tolist()}
        mask = own[spec.mask] if part is None else part
        shape = {"length": int(mask.sum()), "width": int(mask.size), "mask": mask.astype(int).tolist()}
        if spec.tail:
            data = values[mask].astype(np.float64)
            return shape | {"dimensions": spec.tail[0], "mean": float(data.mean()) if data.size else 0.0}
        if mask.ndim == 2:
            return shape | {
                "sentences": [
                    self._tokens(spec.field, row[kept]) for row, kept in zip(values, mask, strict=True) if kept.any()
                ]
            }
        targets = self._layout.targets
        is_causal = targets is not None and (targets.field, targets.kind) == (spec.field, "causal")
        return shape | self._tokens(spec.field, values[mask], (own["labels"] != IGNORED)[mask] if is_causal else None)

    def _tokens(self, field: str, ids: np.ndarray, supervised: np.ndarray | None = None) -> dict[str, Any]:
        reference, numbers = self._reference(field), ids.tolist()
        described = {"ids": numbers, "tokens": reference.spell(numbers), "text": reference.decode(numbers)}
        if supervised is None:
            return described
        runs = groupby(zip(numbers, supervised.tolist(), strict=True), key=lambda pair: pair[1])
        texts = ((reference.decode([token for token, _ in run]), counts) for counts, run in runs)
        marked = "".join(text.join(SUPERVISED_MARKS) if counts else text for text, counts in texts)
        return described | {"supervised": supervised.tolist(), "text": marked}


def format_example(example: dict[str, Any], limit: int) -> Iterator[str]:
    """Lines of text. They hold users' data as it is, so each must be escaped for where it goes."""

    def clipped(text: str) -> str:
        return text if len(text) <= limit else f"{text[:limit]} ... ({len(text) - limit:,} more characters)"

    where = "filler" if example["row"] < 0 else f"row {example['row']}, {example['file']}:{example['line']}"
    border = f", packed row {example['position']}, segment {example['segment']}" if "segment" in example else ""
    yield f"── {where}{border}"
    if example.get("source") is not None:
        yield f"source: {clipped(example['source'])}"
    for name, field in example["fields"].items():
        size = f" ({field['length']} of {field['width']})" if "width" in field else ""
        if "tokens" in field:
            yield f"{name}{size}: {clipped(field['text'])}"
            yield f"  tokens: {clipped(' '.join(field['tokens']))}"
            yield f"  ids:    {clipped(' '.join(map(str, field['ids'])))}"
            yield f"  mask:   {' '.join(f'{flag}x{len(list(run))}' for flag, run in groupby(field['mask']))}"
        elif "sentences" in field:
            yield f"{name}{size}:"
            yield from (
                f"  {number}: {clipped(' '.join(each['tokens']))}" for number, each in enumerate(field["sentences"])
            )
        elif "dimensions" in field:
            yield f"{name}{size}: frames of {field['dimensions']} values, mean {field['mean']:.3f}"
        elif "tags" in field:
            tokens = example["fields"].get(field["of"], {}).get("tokens") or [""] * len(field["tags"])
            pairs = (
                f"{token}/{tag or '-'}".removeprefix("" if token else "/")
                for token, tag in zip(tokens, field["tags"], strict=True)
            )
            yield f"{name}: {clipped(' '.join(pairs))}"
        else:
            (value,) = field.values()
            yield f"{name}: {clipped(', '.join(map(str, value)) if isinstance(value, list) else str(value))}"
