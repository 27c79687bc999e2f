"""`tokens`: ids that are tokenized already, with or without their labels."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.settings import Positive, Problem, doc
from pipeline.errors import quoted
from pipeline.fields.base import Encoded, Example
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import BadValue, each_value, spelled_list
from pipeline.ragged import Ragged
from pipeline.sources.rows import Column, Rows
from pipeline.storage.layout import IGNORED, Layout, Targets
from pipeline.tokenization.settings import Fitted, Tokenizer

_LARGEST = 2**31 - 1


def _integers(value: Any) -> list[int] | None:
    if isinstance(value, str):
        if not value.strip():
            return None
        value = spelled_list(value.strip())
        value = (
            [int(n) if n.lstrip("-").isdecimal() and len(n) < 12 else n for n in value.split()]
            if isinstance(value, str)
            else value
        )
    if not isinstance(value, list) or not all(isinstance(n, int) and abs(n) <= _LARGEST for n in value):
        raise BadValue(f"should hold a list of integers, but holds {quoted(value)}.\nFor text, use type: text.")
    return value


def _integer_lists(column: Column, name: str, encoded: Encoded, optional: bool) -> Ragged:
    """Empty where a row is missing or bad."""
    try:
        lists = column if isinstance(column, pa.Array) else pa.array(column)
        values = lists.flatten()
        if pa.types.is_integer(values.type) and not lists.null_count and not values.null_count:
            return Ragged.from_lengths(values.cast(pa.int32()).to_numpy(), lists.value_lengths().to_numpy())
    except (pa.ArrowException, AttributeError, OverflowError, UnicodeError):  # Python finds the rows at fault.
        pass
    return Ragged.from_lists(each_value(column, name, encoded, optional, _integers, []), np.int32)


class Tokens(TokenizedField):
    """`f_ids`, `f_mask`, `f_lengths`, and `labels` if it is packed or has `labels` or `loss_mask`."""

    class Settings(TokenizedField.Settings, frozen=True, kw_only=True):
        tokenizer: Annotated[
            Tokenizer | None,
            doc("The pretrained one that made the ids. It gives the pad id, and checks and shows them."),
        ] = None  # type: ignore[assignment]
        vocab_size: Annotated[Positive | None, doc("Ids must be under this. Default: the tokenizer's size.")] = None
        labels: Annotated[
            str | None, doc("`causal` for loss on every token, or a column that has each token's id or -100.")
        ] = None
        loss_mask: Annotated[str | None, doc("Instead of `labels`: a column with 1 for each token that has loss.")] = (
            None
        )
        attention_mask: Annotated[
            str | None, doc("The column with 0 for padding, which is removed. Rows may lack it.")
        ] = "attention_mask"

    settings: Settings
    can_be_packed = True

    @property
    def _loss_column(self) -> str | None:
        return self.settings.loss_mask or (None if self.settings.labels == "causal" else self.settings.labels)

    @property
    def columns(self) -> list[str]:
        return [*super().columns, *filter(None, [self._loss_column])]

    @property
    def side_columns(self) -> list[str]:
        return list(filter(None, [self.settings.attention_mask]))

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        if self.settings.labels and self.settings.loss_mask:
            yield ".loss_mask", "give labels or loss_mask, not both."
        if self.has_tokenizer and isinstance(self.tokenizer, Fitted):
            yield ".tokenizer", "name the one that made the ids, as {kind: pretrained, name: ...}, or leave it out."

    def resolved(self) -> Any:
        settings = super().resolved()
        is_causal = self.context.dataset.batching.pack and not self._loss_column
        return replace(settings, labels="causal") if is_causal else settings

    def outputs(self) -> Layout:
        if self._loss_column:
            return self.with_loss_mask(super().outputs())
        return replace(super().outputs(), targets=Targets(self.name, "causal") if self.settings.labels else None)

    def prepared_outputs(self) -> Layout:
        if not self.has_tokenizer:
            return self.outputs()
        layout = super().prepared_outputs()  # A model may have more ids than its tokenizer.
        return replace(layout, arrays=[replace(each, dtype="int32") if each.mask else each for each in layout.arrays])

    @cached_property
    def vocabulary(self) -> Any:
        own = super().vocabulary
        return replace(own, size=max(own.size, self.settings.vocab_size or 0))

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, column, settings = Encoded(), self.columns[0], self.settings
        ids = _integer_lists(rows.columns[column], column, encoded, settings.optional)
        size = settings.vocab_size or (self.vocabulary.size if self.has_tokenizer else _LARGEST)
        advice = "\nName the tokenizer that made the ids, or give the model's vocab_size."
        _reject(
            encoded,
            ids,
            (ids.values < 0) | (ids.values >= size),
            f"{column} has the id {{}}, outside the vocabulary.{advice}",
        )
        flags = ids.with_values(self._beside(ids, rows, self._loss_column, encoded))
        if self._loss_column and settings.labels:
            is_wrong = (flags.values != ids.values) & (flags.values != IGNORED)
            problem = "has the label {}, which is neither its token's id nor -100.\nLabels must not be shifted."
            _reject(encoded, flags, is_wrong, f"{settings.labels} {problem}")
            flags = flags.with_values(flags.values != IGNORED)
        elif self._loss_column:
            problem = "holds {}, where 0 or 1 belongs.\nFor ids and -100, name the column in `labels`."
            _reject(encoded, flags, ~np.isin(flags.values, (0, 1)), f"{settings.loss_mask} {problem}")
        flags = flags.with_values((flags.values != 0).view(np.uint8))
        if not (is_data := self._beside(ids, rows, settings.attention_mask, encoded, optional=True) != 0).all():
            lengths = ids.with_values(is_data).row_sums()
            ids, flags = (Ragged.from_lengths(each.values[is_data], lengths) for each in (ids, flags))
        if self._loss_column:
            self.fit_with_loss_mask(ids, flags, encoded, "no token has a label")
        else:
            encoded.arrays[f"{self.name}_ids"] = ids = self.fit(ids, encoded).apply(ids)
            encoded.supervised = np.maximum(ids.lengths - 1, 0) if settings.labels else None
        return encoded

    def _beside(
        self, ids: Ragged, rows: Rows, name: str | None, encoded: Encoded, optional: bool = False
    ) -> np.ndarray:
        """A column's value for each token, and 1 in a row that lacks the column."""
        values = np.ones(len(ids.values), np.int32)
        if name is None:
            return values
        own = Encoded(bad=encoded.bad)
        given = _integer_lists(rows.columns[name], name, own, optional or self.settings.optional)
        fits = given.lengths == ids.lengths
        for row in set(np.flatnonzero(~fits).tolist()) - (own.missing if optional else set()):
            counts = f"{given.lengths[row]} values for {ids.lengths[row]} tokens"
            encoded.reject(row, f"{name} has {counts}.\nGive one for each token.")
        values[np.repeat(fits, ids.lengths)] = given.values[np.repeat(fits, given.lengths)]
        return values

    def decoded(self, example: Example, ids: list[int]) -> str:
        return super().decoded(example, ids) if self.has_tokenizer else " ".join(map(str, ids)) + " "

    def spelled(self, example: Example, ids: np.ndarray) -> dict[str, Any]:
        if self.has_tokenizer:
            return super().spelled(example, ids)
        return {"ids": ids.tolist(), "tokens": list(map(str, ids)), "text": self.decoded(example, ids.tolist())}


def _reject(encoded: Encoded, lists: Ragged, is_wrong: np.ndarray, problem: str) -> None:
    """`problem` has {} for a row's first wrong value."""
    places = np.flatnonzero(is_wrong)
    rows, firsts = np.unique(lists.row_of(places), return_index=True)
    for row, value in zip(rows.tolist(), lists.values[places[firsts]].tolist(), strict=True):
        encoded.reject(row, problem.replace("{}", str(value)))
