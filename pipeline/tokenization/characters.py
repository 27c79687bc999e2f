"""Questions about the characters of many texts at once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.ragged import Ragged, strings_of, to_arrow, to_numpy, to_strings, utf8_of

_UNSEEN, _SOUND, _DOUBTFUL = range(3)
_HIGH_BITS = np.uint64(0x8080808080808080)


def _decoded(utf8: np.ndarray) -> np.ndarray:
    return np.frombuffer(str(utf8.data, "utf-8").encode("utf-32-le"), np.int32)


def code_points(texts: pa.Array) -> Ragged:
    return Ragged.from_lengths(_decoded(utf8_of(texts).values), to_numpy(pc.utf8_length(texts)))


def rows_beyond_ascii(texts: pa.Array) -> np.ndarray:
    return np.flatnonzero(utf8_of(texts).row_maxima() >= 0x80)


def rewritten(texts: pa.Array, rows: np.ndarray, rewrite: Callable[[str], str], originals: Any = None) -> pa.Array:
    """Some of the texts replaced by a Python function of them, or of the same rows of `originals`."""
    if not len(rows):
        return texts
    chosen = (texts if originals is None else originals).take(to_arrow(rows))
    changed = to_strings(list(map(rewrite, chosen.to_pylist())))
    return strings_of(utf8_of(texts).replaced(rows, utf8_of(changed)))


@cache
def _remover(character_class: str) -> Any:
    from tokenizers import Regex, normalizers

    return normalizers.Replace(Regex(f"[{character_class}]"), "").normalize_str


def is_in(character: str, character_class: str) -> bool:
    r"""Whether a character is in a class such as `\p{L}`, by the Unicode tables of `tokenizers`."""
    return not _remover(character_class)(character)


class DoubtfulCharacters:
    """Finds the texts that hold a doubtful character. Each character beyond ASCII is judged once, when first met."""

    def __init__(self, is_doubtful: Callable[[str], bool]) -> None:
        self._is_doubtful, self._verdicts = is_doubtful, np.full(0x110000, _UNSEEN, np.uint8)
        self._verdicts[:0x80] = _SOUND

    def rows(self, texts: pa.Array) -> np.ndarray:
        data = utf8_of(texts).values
        # Most text is mostly ASCII, which is passed over eight bytes at a time.
        words, rest = data[: len(data) & ~7].view(np.uint64), data[len(data) & ~7 :]
        points = _decoded(np.concatenate([words[(words & _HIGH_BITS) != 0].view(np.uint8), rest]))
        return self.rows_among(code_points(texts)) if len(self._places(points)) else np.zeros(0, np.int64)

    def rows_among(self, characters: Ragged) -> np.ndarray:
        """The same for texts that are given as code points."""
        return np.unique(characters.row_of(self._places(characters.values)))

    def _places(self, points: np.ndarray) -> np.ndarray:
        suspects = np.flatnonzero(self._verdicts.take(points) != _SOUND)
        distinct = np.unique(points[suspects])
        for point in distinct[self._verdicts[distinct] == _UNSEEN].tolist():
            self._verdicts[point] = _DOUBTFUL if self._is_doubtful(chr(point)) else _SOUND
        return suspects[self._verdicts[points[suspects]] == _DOUBTFUL]
