"""A tokenizer, ready to run: each text goes down the list of engines until one takes it."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.errors import PrepadError, quoted
from pipeline.ragged import Ragged, to_arrow, to_strings, utf8_of
from pipeline.tokenization.cuts import STRETCH_CHARACTERS, RowCuts, WordCuts, find_row_cuts, find_word_cuts
from pipeline.tokenization.engines import ENGINES
from pipeline.tokenization.engines.base import Engine, Unsupported, first_difference, reference_ids, slices_of
from pipeline.tokenization.spec import SMALL_DATASET, Spec, saved_config

REFERENCE = "the reference"


@dataclass
class Tally:
    """Which engine took how much text, and which were passed over."""

    bytes: Counter[str] = field(default_factory=Counter)
    fallbacks: dict[str, None] = field(default_factory=dict)  # sentences, each once
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, engine: str, size: int) -> None:
        with self._lock:
            self.bytes[engine] += size

    def shares(self) -> str:
        total = self.bytes.total()
        shares = [f"{engine} took {size / total:.2%}" for engine, size in self.bytes.most_common() if size]
        return ", ".join(shares) or "there was none"


def engines_for(dataset_bytes: int) -> list[type[Engine]]:
    return [kind for kind in ENGINES if dataset_bytes >= SMALL_DATASET or not kind.loads_slowly]


class Encoder:
    """`encode` gives the ids of texts, without special tokens around them."""

    def __init__(self, spec: Spec, files: Mapping[str, Path], kinds: Sequence[type[Engine]] = ENGINES) -> None:
        self.spec, self.files, self.kinds = spec, files, kinds
        # An engine is loaded when a text first reaches it. A string says why it cannot be used.
        self._loaded: dict[type[Engine], Engine | str | None] = {}
        self._loading = threading.Lock()

    @cached_property
    def config(self) -> dict[str, Any]:
        return saved_config(self.files)

    @cached_property
    def word_cuts(self) -> WordCuts | None:
        return find_word_cuts(self.spec)

    def encode(self, texts: pa.Array, tally: Tally | None = None) -> Ragged:
        tally = tally or Tally()
        first = next(self._engines(tally), None) if len(texts) else None
        if first is None:
            ids, declined = Ragged.from_lists([[]] * len(texts), np.int32), np.arange(len(texts))
        else:
            ids, declined = _offer(first, texts, tally)
        if not len(declined):
            return ids
        # A long row is offered again in stretches, as most of them will be free of doubt.
        rest = texts.take(to_arrow(declined))
        is_long = self.kinds and utf8_of(rest).lengths.max() > 2 * STRETCH_CHARACTERS
        if is_long and self._row_cuts:
            stretches, groups = self._row_cuts.split(rest)
            return ids.replaced(declined, self._down_the_list(stretches, tally).merged(groups))
        return ids.replaced(declined, self._down_the_list(rest, tally, skip=first))

    def _down_the_list(self, texts: pa.Array, tally: Tally, skip: Engine | None = None) -> Ragged:
        blocks: list[Ragged] = []
        places, rows = np.empty(len(texts), np.int64), np.arange(len(texts))  # Each row's place among the blocks.

        def keep(ids: Ragged) -> None:
            places[rows] = sum(map(len, blocks)) + np.arange(len(rows))
            blocks.append(ids)

        for engine in self._engines(tally):
            if engine is not skip:
                ids, declined = _offer(engine, texts, tally)
                keep(ids)
                texts, rows = texts.take(to_arrow(declined)), rows[declined]
                if not len(rows):
                    break
        else:
            keep(reference_ids(self.spec, texts))
            tally.add(REFERENCE, len(utf8_of(texts).values))
        return Ragged.concat(blocks).take(places)

    def _engines(self, tally: Tally) -> Iterator[Engine]:
        for kind in self.kinds:
            with self._loading:
                if kind not in self._loaded:
                    self._loaded[kind] = self._load(kind)
            if isinstance(loaded := self._loaded[kind], str):
                tally.fallbacks[f"This tokenizer runs on a slower path than {kind.name}, as {loaded}."] = None
            elif loaded:
                yield loaded
        if set(self.kinds) >= set(ENGINES) and self.spec.model != "SentencePiece" and not any(self._loaded.values()):
            tally.fallbacks["This tokenizer runs on the slow reference, as no engine knows its steps."] = None

    def _load(self, kind: type[Engine]) -> Engine | str | None:
        """An engine that has passed the check, or the reason that there is none."""
        try:
            engine = kind.load(self.spec)
            wrong = engine and first_difference(self.spec, *engine.encode(self._awkward_strings))
        except Unsupported as reason:
            return str(reason)
        except (PrepadError, OSError, MemoryError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            return f"it failed to load: {quoted(str(error).partition(chr(10))[0], 120)}"
        return engine if wrong is None else f"its ids differ from the reference's on {quoted(wrong)}"

    @cached_property
    def _awkward_strings(self) -> pa.Array:
        return to_strings(self.spec.awkward_strings)

    @cached_property
    def _row_cuts(self) -> RowCuts | None:
        """Checked like an engine: the awkward strings are cut wherever the rule allows."""
        cuts = find_row_cuts(self.spec, self.word_cuts)
        if cuts is None:
            return None
        stretches, groups = cuts.split(self._awkward_strings, 1)
        ids = reference_ids(self.spec, stretches).merged(groups)
        return cuts if first_difference(self.spec, ids) is None else None


def _offer(engine: Engine, texts: pa.Array, tally: Tally) -> tuple[Ragged, np.ndarray]:
    blocks, declined_rows = [], []
    for some in slices_of(texts, engine.slice_bytes):
        ids, declined = engine.encode(some)
        blocks.append(ids)
        declined_rows.append(declined + some.offset - texts.offset)
    ids, declined = Ragged.concat(blocks), np.concatenate(declined_rows)
    utf8 = utf8_of(texts)
    tally.add(engine.name, len(utf8.values) - int(utf8.lengths[declined].sum()))
    return ids, declined
