"""Shorter words for a byte-level BPE, in the scripts whose characters take three bytes.

Its pattern makes a whole Chinese phrase one word, which never comes again and is slow to merge. But two neighbouring
ideographs that no token joins can never be merged. A control character between them makes two words that do repeat.
"""

import re
from collections.abc import Collection

import numpy as np

from pipeline.ragged import Ragged, offsets_of, positions_within

SEPARATOR = b"\x01"
_FIRST, _COUNT = 0x4E00, 0x5200  # of the ideographs
_HASH_BITS = 21
_BEFORE_AN_IDEOGRAPH = re.compile(rb"(?<=[\x80-\xbf])(?=[\xe4-\xe9])")
_IN_A_SPACE = np.isin(np.arange(256), [0xC2, 0x9A, 0x80, 0x81])  # the last byte but one of each space beyond ASCII
_ENDS_A_PHRASE = [
    *(point for point in range(128) if not chr(point).isupper()),
    *map(ord, "，。、；：！？（）《》「」“”"),
]


def is_dense(utf8: Ragged) -> bool:
    """Whether characters of three bytes make up most of it."""
    sample = utf8.values[::61]
    return bool(np.count_nonzero(sample >= 0xE0) > len(sample) / 5)


def is_spaced(utf8: Ragged) -> bool:
    """Whether it has spaces between its words, as Hindi and Korean do."""
    sample = utf8.values[::61]
    return bool(np.count_nonzero(sample == ord(" ")) > len(sample) / 32)


def split_at_spaces(utf8: Ragged) -> tuple[Ragged, np.ndarray]:
    """Pieces that end in a visible character beyond ASCII, and the offsets that group them by text."""
    data, starts = utf8.values, np.zeros(len(utf8.values) + 1, bool)
    spaces = np.flatnonzero(data[2:] == ord(" ")) + 2
    starts[spaces[(data[spaces - 1] >= 0x80) & ~_IN_A_SPACE[data[spaces - 2]]]] = starts[utf8.offsets] = True
    offsets = np.flatnonzero(starts)
    return Ragged(data, offsets), np.searchsorted(offsets, utf8.offsets)


def _hashed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    keys = first << np.uint32(16) | second
    keys *= np.uint32(0x9E3779B1)
    keys >>= np.uint32(32 - _HASH_BITS)
    return keys


class PhraseSplitter:
    def __init__(self, tokens: Collection[bytes], only_whole_words: Collection[bytes]) -> None:
        """`only_whole_words` are the tokens that no merges lead to. No cut may make a word of one."""
        borders = {
            (token[: border.start()][-3:], token[border.start() :][:3])
            for token in tokens
            if not token.isascii()
            for border in _BEFORE_AN_IDEOGRAPH.finditer(token)
        }
        borders |= {pair for token in only_whole_words for pair in ((b"", token[:3]), (token[-3:], b""))}
        points = np.arange(_FIRST, _FIRST + _COUNT, dtype=np.uint32)
        spellings = np.frombuffer(points.tobytes().decode("utf-32-le").encode(), np.uint8).reshape(-1, 3)

        def holding(part: bytes, place: int) -> np.ndarray:
            """A token may hold just a part of a character, and then joins all those that have this part."""
            return points[(spellings[:, place : place + len(part)] == list(part)).all(1)]

        self._joined = np.zeros(1 << _HASH_BITS, bool)  # by a hash of two characters. A clash only costs a cut.
        whole = [(before + after).decode(errors="replace") for before, after in borders if len(before + after) == 6]
        pairs = np.array([list(map(ord, pair)) for pair in whole if len(pair) == 2], np.uint32).reshape(-1, 2)
        self._joined[_hashed(*pairs.T)] = True
        for before, after in borders:
            if len(before + after) < 6:
                self._joined[_hashed(holding(before, 3 - len(before))[:, None], holding(after, 0))] = True

    def with_separators(self, utf8: Ragged, characters: Ragged) -> Ragged:
        """UTF-8 texts, given also as code points, with a SEPARATOR between each two ideographs that no token joins."""
        points = np.append(characters.values, np.int32(0)).view(np.uint32)
        is_ideograph = points - np.uint32(_FIRST) < _COUNT
        is_cut = is_ideograph[:-1] & is_ideograph[1:] & ~self._joined.take(_hashed(points[:-1], points[1:]))
        # Whether o200k's word goes on into a capital depends on how it began, which a cut would hide.
        starts, ends = np.flatnonzero(np.diff(is_ideograph, prepend=False)).reshape(-1, 2).T
        unsure = ~np.isin(points[ends], _ENDS_A_PHRASE)
        lengths = (ends - starts)[unsure]
        is_cut[np.repeat(starts[unsure], lengths) + positions_within(lengths)] = False
        is_cut[characters.offsets[1:] - 1] = False

        places = offsets_of(is_cut.view(np.uint8) + np.uint8(1))
        spread = np.full(places[-1], ord(SEPARATOR), np.uint32)
        spread[places[:-1]] = points[:-1]
        data = np.frombuffer(str(spread.data, "utf-32-le").encode(), np.uint8)
        return Ragged(data, utf8.offsets + places[characters.offsets] - characters.offsets)
