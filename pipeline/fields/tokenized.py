"""What the fields with a tokenizer share."""

from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from pipeline.config.fields import Fitted, Jieba, Prose, Tokenized
from pipeline.errors import ConfigError
from pipeline.fields.base import Context, Field, sequence_layout
from pipeline.layout import BLANK, BOS, EOS, PAD, UNK, Layout, Vocabulary
from pipeline.ragged import Ragged, join_rows, narrowest_integer
from pipeline.tokenization.encoder import Encoder, Tally
from pipeline.tokenization.normalizing import normalized
from pipeline.tokenization.spec import SpecialTokens
from pipeline.tokenization.words import around_tokens, segmented

T = TypeVar("T", bound=Tokenized)


class TokenizedField(Field[T]):
    def __init__(self, name: str, settings: T, context: Context) -> None:
        super().__init__(name, settings, context)
        self.tokenizer, self.tally = context.dataset.tokenizer_of(name), Tally()

    @cached_property
    def encoder(self) -> Encoder:
        return self.context.encoder_for(self.name)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size, blank = self.encoder.spec.size, self.tokenizer.blank
        if isinstance(self.tokenizer, Fitted):
            return Vocabulary(size, PAD, UNK, BOS, EOS, BLANK if blank else None)
        pad, unk, bos, eos = map(self.encoder.spec.role_ids.get, ("pad", "unk", "bos", "eos"))
        return Vocabulary(size + blank, (eos or 0) if pad is None else pad, unk, bos, eos, size if blank else None)

    def ids_layout(self) -> Layout:
        dtype = narrowest_integer(0, self.vocabulary.size - 1)
        return sequence_layout(self.name, f"{self.name}_ids", dtype, "int64", self.vocabulary.pad_id)

    def ids_of(self, texts: pa.Array) -> Ragged:
        """The ids of raw texts, with no special tokens around them."""
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, Fitted) or not tokenizer.special_tokens:
            return self.encoder.encode(self._cleaned(texts), self.tally)
        segments, tokens, groups = around_tokens(texts, tokenizer.special_tokens)
        ids = np.array(list(map(tokenizer.reserved_tokens().index, tokenizer.special_tokens)), np.int32)
        plain = self.encoder.encode(self._cleaned(segments), self.tally)
        return join_rows(plain, tokens.with_values(ids[tokens.values])).merged(groups)

    def fitted_on(self, texts: pa.Array) -> pa.Array:
        """The part of raw texts that the vocabulary has to cover."""
        assert isinstance(self.tokenizer, Fitted)
        special = self.tokenizer.special_tokens
        return self._cleaned(around_tokens(texts, special)[0] if special else texts)

    def _cleaned(self, texts: pa.Array) -> pa.Array:
        # Words that carry tags are segmented already.
        if isinstance(self.tokenizer, Jieba) and not self.context.dataset.is_tagged(self.name):
            texts = segmented(texts)
        if not isinstance(self.settings, Prose):
            return texts
        return normalized(texts, lowercase=self.settings.lowercase, form=self.settings.normalize)

    def special_tokens_for(self, texts: int, settings: Prose) -> SpecialTokens:
        """The tokenizer's own special tokens, with bos and eos where they are asked for and not there already."""
        own, vocabulary = self.encoder.spec.single if texts == 1 else self.encoder.spec.pair, self.vocabulary
        if own is None:
            raise ConfigError(
                f"fields.{self.name}: the template in this tokenizer's post-processor leaves a text out or repeats it."
                "\nCorrect it in the tokenizer.json, or join the columns with the field's `template`."
            )
        ids, types = [list(part) for part in own.ids], [list(part) for part in own.types]
        for role, wanted, token in (("bos", settings.bos, vocabulary.bos_id), ("eos", settings.eos, vocabulary.eos_id)):
            if not wanted:
                continue
            if token is None:
                raise ConfigError(f"fields.{self.name}.{role}: this tokenizer names no {role} token.")
            if role == "bos" and ids[0][:1] != [token]:
                ids[0].insert(0, token)
                types[0].insert(0, own.text_types[0])
            for after in range(1, texts + 1) if role == "eos" else ():
                if token not in ids[after]:
                    ids[after].append(token)
                    types[after].append(own.text_types[after - 1])
        return SpecialTokens(ids, types, own.text_types, own.swapped)
