"""What other batching settings would give, from shapes alone."""

from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.batching.bounds import Bounds
from pipeline.batching.planner import checked_shapes
from pipeline.batching.splits import batch_bytes, document_tokens, field_columns, plan_examples
from pipeline.config import Batching, Dataset
from pipeline.config.parsing import parse
from pipeline.config.rules import batching_problems
from pipeline.errors import ConfigError
from pipeline.loading.stored_split import StoredSplit
from pipeline.storage.layout import ArraySpec, Axis, Layout

_DEFAULT_MAX_FRAMES = (4096, 8192, 16384, 32768)


@dataclass
class Subject:
    shapes: np.ndarray
    layout: Layout
    batching: dict[str, Any] = field(default_factory=dict)
    pad_to: dict[str, int | None] = field(default_factory=dict)
    excluded: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    tokens: dict[str, np.ndarray] = field(default_factory=dict)
    mask_bytes: float = 1 / 8


def subject_of_split(stored: StoredSplit) -> Subject:
    table, config, layout = stored.plan.table, stored.manifest.config, stored.split.layout
    pad_to = {name: settings.get("pad_to") for name, settings in config["fields"].items()}
    mask_bytes = 1 if stored.manifest.format == "pt" else 1 / 8
    return Subject(
        table("shape_info"),
        layout,
        msgspec.to_builtins(msgspec.convert(config, Dataset).batching_of(stored.name)),
        pad_to,
        table("excluded"),
        document_tokens(layout, stored.plan.details),
        mask_bytes,
    )


def subject_of_file(path: Path) -> Subject:
    """Sizes are reckoned at two bytes a token."""
    try:
        if path.suffix.lower() == ".npy":
            loaded = np.load(path, allow_pickle=False)
        else:
            import torch

            loaded = torch.load(path, "cpu", weights_only=True).numpy()
    except Exception:  # Either library fails in many ways on a file that is not its own.
        raise ConfigError(f"{path}: expected one [N] or [N, K] integer array, saved as .npy or .pt.") from None
    shapes = checked_shapes(loaded)
    if not len(shapes):
        raise ConfigError(f"{path} has no rows.")
    names = [("T", "U")[column] if column < 2 else f"column{column}" for column in range(shapes.shape[1])]
    arrays = [ArraySpec(name, name, "uint16", axes=(name,), lengths=name, mask=name) for name in names]
    return Subject(shapes, Layout(arrays, [Axis(name, name) for name in names]))


def compare(subject: Subject, options: dict[str, list[int]]) -> list[dict[str, Any]]:
    """Each combination of the options' values, between the dataset's own settings and unsorted batches."""
    options = dict(options)
    budgets = [{name: value} for name in ("max_frames", "batch_size") for value in options.pop(name)]
    others: list[list[dict[str, Any]]] = [
        [{name: {"length": value} if name == "pack" else value} for value in values]
        for name, values in options.items()
        if values
    ]
    if not budgets and (not subject.batching or not others):
        budgets = [{"max_frames": value} for value in _DEFAULT_MAX_FRAMES]
    results: list[dict[str, Any]] = (
        [{"settings": "as built"} | _evaluate(subject, subject.batching)] if subject.batching else []
    )
    for choices in product(budgets or [{}], *others):
        changes: dict[str, Any] = {key: value for choice in choices for key, value in choice.items()}
        label = " ".join(f"{key}={value['length'] if key == 'pack' else value}" for key, value in changes.items())
        cleared = {"max_frames": None, "batch_size": None} if budgets else {}
        results.append({"settings": label} | _evaluate(subject, subject.batching | cleared | changes))
    size = max(1, round(len(subject.shapes) / max(results[0]["batches"], 1)))
    results.append(
        {"settings": f"unsorted, batch_size={size}"} | _evaluate(subject, {"batch_size": size, "sort": False})
    )
    return results


def _evaluate(subject: Subject, settings: dict[str, Any]) -> dict[str, Any]:
    batching: Batching = parse(settings, Batching, "batching")
    layout = subject.layout
    for path, problem in batching_problems(batching, len(layout.sequences) + bool(subject.batching.get("max_joint"))):
        raise ConfigError(f"batching{path}: {problem}")
    if batching.pack and (len(layout.planned_axes) > 1 or len({spec.field for spec in layout.arrays} - {""}) > 1):
        raise ConfigError("Packing needs exactly one field: chat or text.")
    oversize = "alone" if batching.oversize == "error" else batching.oversize
    planned = plan_examples(
        subject.shapes,
        layout,
        msgspec.structs.replace(batching, oversize=oversize),
        subject.pad_to,
        subject.excluded,
        subject.tokens,
    )
    plan, bounds = planned.plan, Bounds(batching, list(field_columns(layout).values()))
    widths = np.ones((len(plan), len(layout.axes)), np.int64)
    widths[:, [axis.planned for axis in layout.axes]] = plan.widths
    result = {
        "batches": len(plan),
        "padding": {name: each.padding for name, each in planned.statistics.items()},
        "largest_batch": max(each.largest_batch for each in planned.statistics.values()),
        "shapes": plan.distinct_shapes(),
        "bytes": int(batch_bytes(layout, plan.heights, widths, subject.mask_bytes).sum()),
        "rows_a_batch": len(plan.batches.values) / max(len(plan), 1),
        "oversize": len(plan.dropped) + int((bounds.capacity(plan.widths) == 0).sum()),
    }
    if len(layout.planned_axes) == len(layout.sequences) == 2:
        used, (frames, tokens) = subject.shapes[plan.batches.values].astype(np.int64), plan.widths.astype(np.int64).T
        result["joint_padding"] = 1 - float(
            np.dot(used[:, 0], used[:, 1] + 1) / max(np.dot(plan.heights * frames, tokens + 1), 1)
        )
    return result
