"""What the fields with a tokenizer share."""

from functools import cached_property
from typing import TypeVar

from pipeline.config.fields import Prose, Tokenized
from pipeline.errors import ConfigError
from pipeline.fields.base import Field, sequence_layout
from pipeline.layout import Layout
from pipeline.ragged import narrowest_integer
from pipeline.tokenization.encoder import Encoder
from pipeline.tokenization.reference import Frame

T = TypeVar("T", bound=Tokenized)


class TokenizedField(Field[T]):
    @cached_property
    def encoder(self) -> Encoder:
        return self.context.encoder_for(self.name)

    def ids_layout(self) -> Layout:
        vocabulary = self.encoder.vocabulary
        dtype = narrowest_integer(0, vocabulary.size - 1)
        return sequence_layout(self.name, f"{self.name}_ids", dtype, "int64", vocabulary.pad_id)

    def frame_for(self, texts: int, settings: Prose) -> Frame:
        """The tokenizer's own special tokens, with bos and eos where they are asked for and not there already."""
        own, vocabulary = self.encoder.frame(texts), self.encoder.vocabulary
        ids, types = [list(part) for part in own.specials], [list(part) for part in own.special_types]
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
        return Frame(ids, types, own.text_types)
