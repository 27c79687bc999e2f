"""Two texts in one sequence, as the tokenizer's template joins them."""

from typing import NamedTuple

import numpy as np

from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded
from pipeline.fields.sequence import Cut, cut_to
from pipeline.fields.tokenized import ProseField
from pipeline.ragged import Ragged, join_rows
from pipeline.tokenization.spec import SpecialTokens


class Passages(NamedTuple):
    """Where each example has a text field's only or second text."""

    ids: Ragged  # by row, uncut
    cut: Cut
    positions: np.ndarray  # by example: that of the first token


def encode_pairs(
    field: ProseField, first: Ragged, second: Ragged, specials: SpecialTokens, encoded: Encoded, stride: int = 0
) -> Passages:
    """Sets the ids, the type ids and the lengths."""
    window, reserved, whole = field.settings.overflow == "window", sum(map(len, specials.ids)), second
    a, b = first.lengths, second.lengths
    field.judge_lengths(a + b + reserved, encoded)
    encoded.empty, cut = a + b == 0, cut_to(b, None, window=False)
    if (room := field.room_for_content(reserved)) is not None:
        if stride >= room:
            raise ConfigError(f"fields.{field.name}.stride: a window holds only {room} tokens. Lower it.")
        # Longest first: the shorter text keeps up to half the room, and an odd place goes to the longer.
        share = min(room // 2, room - stride - 1) if window else np.where(a <= b, room // 2, room - room // 2)
        kept = np.minimum(a, np.maximum(share, room - b))
        # Windows run over the second text, each with the first before it, as in question answering.
        cut = cut_to(b, np.maximum(room - kept, window), window=window, stride=stride)
        if window:
            encoded.windows, encoded.truncated = cut.rows, kept < a
        first, second = first.slices(cut.rows, 0, kept[cut.rows]), cut.apply(second)
    positions = len(specials.ids[0]) + (first.lengths + len(specials.ids[1])) * (not specials.swapped)
    texts = (second, first) if specials.swapped else (first, second)
    types = [
        text.with_values(np.full(len(text.values), type_id, np.uint8))
        for text, type_id in zip(texts, specials.text_types, strict=True)
    ]
    for key, around, (one, other) in (("ids", specials.ids, texts), ("type_ids", specials.types, types)):
        encoded.arrays[f"{field.name}_{key}"] = join_rows(around[0], one, around[1], other, around[2])
    encoded.axes[field.name] = first.lengths + second.lengths + reserved
    return Passages(whole, cut, positions)
