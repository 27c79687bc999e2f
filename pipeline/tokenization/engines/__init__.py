"""The engines, in the order that they are offered a text. What the last one declines goes to the reference."""

from pipeline.tokenization.engines.base import Engine
from pipeline.tokenization.engines.bpe import Gigatoken
from pipeline.tokenization.engines.tables import CharacterTable, WordTable
from pipeline.tokenization.engines.unigram import UnigramSearch
from pipeline.tokenization.engines.word_cache import WordCache

__all__ = ["ENGINES", "Engine"]
ENGINES: list[type[Engine]] = [Gigatoken, CharacterTable, WordTable, UnigramSearch, WordCache]
