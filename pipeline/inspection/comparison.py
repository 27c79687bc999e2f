"""What other batching settings would give, from shapes alone."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.batching.planner import checked_shapes
from pipeline.build.split_planning import batch_bytes, document_tokens, plan_examples
from pipeline.config import Batching
from pipeline.config.parsing import parse
from pipeline.config.rules import batching_problems
from pipeline.errors import ConfigError
from pipeline.layout import ArraySpec, Axis, Layout
from pipeline.loading.stored_split import StoredSplit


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
        config["batching"],
        pad_to,
        table("excluded"),
        document_tokens(layout, table("details")),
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


def evaluate(subject: Subject, settings: dict[str, Any]) -> dict[str, Any]:
    batching: Batching = parse(settings, Batching, "batching")
    layout = subject.layout
    for path, problem in batching_problems(batching, len(layout.sequences) + bool(subject.batching.get("max_joint"))):
        raise ConfigError(f"batching{path}: {problem}")
    if batching.pack and len(layout.planned_axes) > 1:
        raise ConfigError("Packing needs exactly one sequence field.")
    oversize = "alone" if batching.oversize == "error" else batching.oversize
    planned = plan_examples(
        subject.shapes,
        layout,
        msgspec.structs.replace(batching, oversize=oversize),
        subject.pad_to,
        subject.excluded,
        subject.tokens,
    )
    plan = planned.plan
    widths = np.ones((len(plan), len(layout.axes)), np.int64)
    widths[:, [axis.planned for axis in layout.axes]] = plan.widths
    result = {
        "batches": len(plan),
        "padding": {name: each.padding for name, each in planned.statistics.items()},
        "largest_batch": max(each.largest_batch for each in planned.statistics.values()),
        "shapes": plan.distinct_shapes(),
        "bytes": int(batch_bytes(layout, plan.heights, widths, subject.mask_bytes).sum()),
        "rows_a_batch": len(plan.batches.values) / max(len(plan), 1),
    }
    if len(layout.planned_axes) == len(layout.sequences) == 2:
        used, (frames, tokens) = subject.shapes[plan.batches.values].astype(np.int64), plan.widths.astype(np.int64).T
        result["joint_padding"] = 1 - float(
            np.dot(used[:, 0], used[:, 1] + 1) / max(np.dot(plan.heights * frames, tokens + 1), 1)
        )
    return result
