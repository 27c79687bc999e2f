"""What the fields with a tokenizer share."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.settings import Problem, doc
from pipeline.errors import ConfigError
from pipeline.fields.base import Context, Encoded, Example, Passage, Shown
from pipeline.fields.sequence import Cut, SequenceField
from pipeline.ragged import Ragged, join_rows, narrowest_integer
from pipeline.sources.rows import Rows
from pipeline.storage.layout import BLANK, BOS, EOS, FITTED, IGNORED, PAD, UNK, ArraySpec, Layout, Targets, Vocabulary
from pipeline.tokenization.encoder import Encoder, Tally
from pipeline.tokenization.normalizing import normalized
from pipeline.tokenization.pretrained import MODEL
from pipeline.tokenization.saving import tokenizer_of_field
from pipeline.tokenization.settings import Fitted, Jieba, Pretrained, Shared, Tokenizer, Word
from pipeline.tokenization.spec import SpecialTokens
from pipeline.tokenization.words import around_tokens, segmented


class TokenizedField(SequenceField):
    """A field whose `<name>_ids` come from a tokenizer: its own, or one that it shares with another field."""

    class Settings(SequenceField.Settings, frozen=True, kw_only=True):
        tokenizer: Annotated[Tokenizer, doc("See the tokenizer kinds.")] = Word()

    settings: Settings
    taken_by_like: tuple[str, ...] = ("tokenizer",)

    def __init__(self, name: str, settings: Settings, context: Context) -> None:
        super().__init__(name, settings, context)
        self.owner = settings.tokenizer.field if isinstance(settings.tokenizer, Shared) else name
        self.tally = Tally()
        self.holds_the_gil |= isinstance(settings.tokenizer, Jieba)

    @property
    def has_tokenizer(self) -> bool:
        return self.settings.tokenizer is not None

    @property
    def tokenizer(self) -> Fitted | Pretrained:
        owner: Any = self.context.fields[self.owner]
        settings: Fitted | Pretrained = owner.settings.tokenizer
        return settings

    @property
    def needs_train(self) -> bool:
        return isinstance(self.settings.tokenizer, Fitted)

    def check(self) -> Iterator[Problem]:
        def has_a_tokenizer(other: Any) -> bool:
            return isinstance(other, TokenizedField) and not isinstance(other.settings.tokenizer, Shared | None)

        settings, pack = self.settings, self.context.dataset.batching.pack
        if self.has_tokenizer:
            yield from self.check_reference(".tokenizer.field", self.owner, "a field with a tokenizer", has_a_tokenizer)
        yield from super().check()
        if not isinstance(settings.pad_value or 0, int):
            yield ".pad_value", "token ids are padded with an integer."
        for token in getattr(settings.tokenizer, "special_tokens", ()):
            if token.split() != [token] or token == "<pad>":
                yield ".tokenizer.special_tokens", f"{token!r} cannot be one. Leave out white space, and <pad>."
        if pack and (settings.pad_side == "left" or settings.pad_to):
            yield "", "packed rows are padded on the right, to pack.length: drop pad_side and pad_to."
        if pack and pack.mode == "best_fit" and (settings.max_length or 0) > pack.length:
            yield ".max_length", f"best_fit keeps examples whole, so this must be {pack.length} at most."

    def resolved(self) -> Any:
        settings, pack = super().resolved(), self.context.dataset.batching.pack
        if pack and pack.mode == "best_fit" and settings.overflow:
            return replace(settings, max_length=settings.max_length or pack.length)
        return settings

    def encoding_settings(self) -> Any:
        settings = super().encoding_settings()
        if isinstance(settings.tokenizer, Pretrained):
            return replace(settings, tokenizer=replace(settings.tokenizer, name="", revision=""))
        return settings

    def outputs(self) -> Layout:
        return self.sequence(f"{self.name}_ids", "int32")

    def with_loss_mask(self, layout: Layout) -> Layout:
        """With causal labels on the tokens that `fit_with_loss_mask` flags."""
        flags = ArraySpec(f"{self.name}_supervised", self.name, "uint8", None, axes=(self.name,))
        return replace(layout, arrays=[*layout.arrays, flags], targets=Targets(self.name, "causal", flags.key))

    def fit_with_loss_mask(self, ids: Ragged, flags: Ragged, encoded: Encoded, why_idle: str) -> None:
        """Store both arrays, within the length settings. Rows and windows with nothing to supervise are left out."""
        cut = self.fit(ids, encoded)
        firsts = np.minimum(cut.lengths, 1)  # An example's first token has nothing before it to be predicted from.
        counts = flags.slices(cut.rows, cut.starts + firsts, cut.lengths - firsts).row_sums()
        is_idle = np.bincount(cut.rows, counts, len(ids)) == 0
        if encoded.windows is not None and self.context.filters:
            kept = (counts > 0) | is_idle[cut.rows]
            cut, counts = Cut(cut.rows[kept], cut.starts[kept], cut.lengths[kept]), counts[kept]
            encoded.windows, encoded.axes[self.name] = cut.rows, cut.lengths
        if self.context.filters and is_idle.any():
            is_idle[list(encoded.missing)] = False
            problem, is_cut = f"{self.name} has nothing to supervise", flags.row_sums() > 0
            encoded.leave_out(is_idle & is_cut, f"{problem}: the prompt fills max_length {self.settings.max_length}")
            encoded.leave_out(is_idle, f"{problem}: {why_idle}")
        encoded.supervised = counts
        encoded.arrays = {f"{self.name}_ids": cut.apply(ids), f"{self.name}_supervised": cut.apply(flags)}

    def prepared_outputs(self) -> Layout:
        layout, dtype = self.outputs(), narrowest_integer(0, self.vocabulary.size - 1)
        arrays = [replace(s, dtype=dtype, pad=self.vocabulary.pad_id) if s.mask else s for s in layout.arrays]
        return replace(layout, arrays=arrays)

    @cached_property
    def encoder(self) -> Encoder:
        assert self.context.encoder_for is not None
        encoder: Encoder = self.context.encoder_for(self.owner)
        return encoder

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size, blank, pads = self.encoder.spec.size, self.tokenizer.blank is True, self.tokenizer.blank == "pad"
        if isinstance(self.tokenizer, Fitted):
            reserved = self.tokenizer.reserved_tokens()
            mask = next((reserved.index(token) for token in ("<mask>", "[MASK]") if token in reserved), None)
            return Vocabulary(
                size, PAD, UNK, BOS, EOS, BLANK if blank else PAD if pads else None, mask, list(range(len(reserved)))
            )
        pad, unk, bos, eos, mask = map(self.encoder.spec.role_ids.get, ("pad", "unk", "bos", "eos", "mask"))
        pad = (eos or 0) if pad is None else pad
        return Vocabulary(
            size + blank,
            pad,
            unk,
            bos,
            eos,
            size if blank else pad if pads else None,
            mask,
            self.encoder.spec.special_ids,
        )

    def longest_for_model(self) -> int | None:
        longest = self.encoder.config.get("model_max_length")  # transformers writes 1e30 where it knows none.
        return int(longest) if isinstance(longest, int | float) and 0 < longest < 2**31 else None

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

    def texts(self, rows: Rows) -> pa.Array:
        """What a vocabulary is fitted on."""
        raise NotImplementedError

    def text_settings(self) -> Any:
        """Whatever `texts` depends on, for the cache key."""
        return self.encoding_settings()

    def _cleaned(self, texts: pa.Array) -> pa.Array:
        return segmented(texts) if isinstance(self.tokenizer, Jieba) else texts

    def saved_tokenizer(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """The files that are published as this field's tokenizer, given those that the build ran."""
        return files

    def show(self, example: Example) -> Shown:
        mask, data, heading = self.shown_mask(example)
        data |= self.spelled(example, example.arrays[f"{self.name}_ids"][mask])
        text: list[str | Passage] = [f"{heading} {data['text']}"]
        for targets in example.layout.all_targets:
            if (targets.field, targets.kind) == (self.name, "causal"):
                data["supervised"] = (example.arrays[f"{targets.prefix}labels"] != IGNORED)[mask].tolist()
                runs = groupby(zip(data["ids"], data["supervised"], strict=True), key=lambda pair: pair[1])
                passage = Passage([(self.decoded(example, [token for token, _ in run]), has) for has, run in runs])
                data["text"], text = str(passage), [heading, *_lines_of(passage)]
        lines = [
            *text,
            f"  tokens: {' '.join(data['tokens'])}",
            f"  ids:    {' '.join(map(str, data['ids']))}",
            f"  mask:   {' '.join(f'{flag}x{len(list(run))}' for flag, run in groupby(data['mask']))}",
        ]
        return Shown(data, lines)

    def decoded(self, example: Example, ids: list[int]) -> str:
        return str(example.reference_for(self.name).decode(ids))

    def spelled(self, example: Example, ids: np.ndarray) -> dict[str, Any]:
        reference, numbers = example.reference_for(self.name), ids.tolist()
        return {"ids": numbers, "tokens": reference.spell(numbers), "text": reference.decode(numbers)}


def _lines_of(passage: Passage) -> list[Passage]:
    lines = [[("  │ ", False)]]
    for text, has_loss in passage.stretches:
        first, *others = text.split("\n")
        lines[-1].append((first, has_loss))
        lines += [[("  │ ", False), (other, has_loss)] for other in others]
    return [Passage([stretch for stretch in line if stretch[0]]) for line in lines]


class ProseField(TokenizedField):
    """A tokenized field of plain text, which may be cleaned first and gets special tokens around it."""

    class Settings(TokenizedField.Settings, frozen=True, kw_only=True):
        bos: Annotated[bool, doc("Start with the bos token, unless the tokenizer adds it itself.")] = False
        eos: Annotated[
            bool | None, doc("End with the eos token, unless the tokenizer adds it itself. Default: if packed.")
        ] = None
        lowercase: Annotated[bool, doc("Lowercase before tokenizing.")] = False
        normalize: Annotated[Literal["NFC", "NFKC", "NFD", "NFKD"] | None, doc("Unicode normal form.")] = None

    settings: Settings
    taken_by_like = "tokenizer", "bos", "eos", "lowercase", "normalize"
    has_words = False  # Whether its text comes split into words already.

    def text_settings(self) -> Any:
        own = {key: getattr(self.settings, key, None) for key in ("template", "split", "lowercase", "normalize")}
        return self.columns, self.has_words, own

    def _cleaned(self, texts: pa.Array) -> pa.Array:
        texts = texts if self.has_words else super()._cleaned(texts)
        return normalized(texts, lowercase=self.settings.lowercase, form=self.settings.normalize)

    def saved_tokenizer(self, files: dict[str, bytes]) -> dict[str, bytes]:
        if not isinstance(self.tokenizer, Fitted):
            return files
        own, limit = self.settings, self.settings.max_length if self.settings.overflow in (None, "truncate") else None
        whole = tokenizer_of_field(
            files[MODEL],
            self.tokenizer,
            lowercase=own.lowercase,
            form=own.normalize,
            bos=own.bos,
            eos=bool(own.eos),
            limit=limit,
        )
        return {MODEL: whole, FITTED: files[MODEL]}

    def special_tokens_for(self, texts: int) -> SpecialTokens:
        """The tokenizer's own special tokens, with bos and eos where they are asked for and not there already."""
        own, vocabulary = self.encoder.spec.single if texts == 1 else self.encoder.spec.pair, self.vocabulary
        if own is None:
            raise ConfigError(
                f"fields.{self.name}: the template in this tokenizer's post-processor leaves a text out or repeats it."
                "\nCorrect it in the tokenizer.json, or join the columns with the field's `template`."
            )
        ids, types, settings = list(map(list, own.ids)), list(map(list, own.types)), self.settings
        for role, wanted, token in (("bos", settings.bos, vocabulary.bos_id), ("eos", settings.eos, vocabulary.eos_id)):
            if not wanted:
                continue
            if token is None and role == "eos" and ids[-1] and self.context.dataset.batching.pack:
                continue  # A token of its own, such as [SEP], ends each text.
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
