"""`chat`: a conversation in its model's template, with loss on the assistant's tokens."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.fields import Chat
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded
from pipeline.fields.chat_messages import conversation_of
from pipeline.fields.chat_template import ChatTemplate, Span
from pipeline.fields.lengths import fit_sequence
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import SURROGATE, BadValue, is_missing, note_missing
from pipeline.layout import ArraySpec, Layout, Targets
from pipeline.ragged import Ragged, to_strings, utf8_of
from pipeline.readers.rows import Rows, as_list
from pipeline.tokenization.examination import read_bpe
from pipeline.tokenization.spec import content_of


class ChatField(TokenizedField[Chat]):
    def layout(self) -> Layout:
        name, layout = self.name, self.ids_layout()
        flags = ArraySpec(f"{name}_supervised", name, "uint8", None, axes=(name,))
        return replace(layout, arrays=[*layout.arrays, flags], targets=Targets(name, "causal", flags.key))

    @cached_property
    def _templates(self) -> tuple[ChatTemplate, ChatTemplate]:
        """For conversations without tools, and with them."""
        encoder = self.encoder
        if encoder.spec.model == "SentencePiece":
            raise ConfigError(
                f"fields.{self.name}: a chat field needs a tokenizer.json, as a .model file knows no chat tokens.\n"
                "transformers writes one with AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
            )
        path = (
            self.context.root / self.settings.template
            if self.settings.template
            else encoder.files.get("chat_template.jinja")
        )
        try:
            source = path.read_text(encoding="utf-8-sig") if path else encoder.config.get("chat_template")
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
        named: dict[str, Any] = (
            {each["name"]: each["template"] for each in source} if isinstance(source, list) else {"default": source}
        )
        source = named.get("default")
        if not source:
            raise ConfigError(
                f"fields.{self.name}: this tokenizer has no chat template.\n"
                "Use an instruction-tuned model's tokenizer, or name a Jinja file in the field's `template` setting."
            )
        variables = {}
        for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask"):
            usual = None if encoder.config else encoder.spec.role_tokens.get(role)
            if token := content_of(encoder.config.get(f"{role}_token")) or usual:
                variables[f"{role}_token"] = token
        added = [token.content for token in encoder.spec.added]
        plain = ChatTemplate(source, variables, added)
        has_own = self.settings.tools and "tool_use" in named
        return plain, ChatTemplate(named["tool_use"], variables, added, []) if has_own else plain

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        encoded, name = Encoded(), self.name
        rendered = self._render(rows, encoded)
        texts = to_strings([text for text, _ in rendered])
        content = self.ids_of(texts)
        flags = content.with_values(self._supervised(rendered, texts, content))
        cut = fit_sequence(name, content, self.settings, encoded)
        ids, flags = cut.apply(content), cut.apply(flags)
        # An example's first token has nothing before it to be predicted from.
        encoded.supervised = flags.slices(
            np.arange(len(flags)), np.minimum(flags.lengths, 1), np.maximum(flags.lengths - 1, 0)
        ).row_sums()
        idle = np.bincount(cut.rows, encoded.supervised, len(rows)) == 0
        idle[list(encoded.missing)] = False
        encoded.leave_out(
            idle,
            lambda row: (
                f"{name} has nothing to supervise: "
                + (
                    f"the prompt fills max_length {self.settings.max_length}"
                    if rendered[row][1]
                    else "no assistant turn"
                )
            ),
        )
        encoded.arrays = {f"{name}_ids": ids, f"{name}_supervised": flags}
        return encoded

    def _render(self, rows: Rows, encoded: Encoded) -> list[tuple[str, list[Span]]]:
        names = [*self.columns, *self.settings.side_columns()]
        rendered: list[tuple[str, list[Span]]] = [("", [])] * len(rows)
        for row, values in enumerate(zip(*(as_list(rows.columns[name]) for name in names), strict=True)):
            record = dict(zip(names, values, strict=True))
            if absent := [column for column in self.columns if is_missing(record[column])]:
                note_missing(encoded, row, absent[0], self.settings.optional)
                continue
            templates = self._templates
            try:
                conversation = conversation_of(record, self.columns, self.settings)
                text, spans = templates[bool(conversation.tools)].render(conversation)
                text.encode()
                rendered[row] = text, spans
            except UnicodeEncodeError:
                encoded.reject(row, f"the conversation {SURROGATE}")
            except BadValue as problem:
                encoded.reject(row, f"the conversation {problem}")
            except ConfigError as problem:
                encoded.reject(row, str(problem))
        return rendered

    @cached_property
    def _token_bytes(self) -> np.ndarray | None:
        """The length of each token, for a tokenizer whose tokens spell out the text's bytes."""
        spec = self.encoder.spec
        spells_bytes = any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in spec.splitters)
        if not (spec.bpe and spells_bytes):
            return None
        lengths, vocabulary = np.zeros(spec.size, np.int32), read_bpe(spec.path).vocab
        lengths[list(vocabulary.values())] = list(map(len, vocabulary))
        for token in spec.added:
            lengths[token.id] = len(token.content.encode())
        return lengths

    def _supervised(self, rendered: list[tuple[str, list[Span]]], texts: pa.Array, content: Ragged) -> np.ndarray:
        """1 for each token that overlaps a reply."""
        ends = np.zeros(len(content.values) + 1, np.int64)
        spelled_out = np.zeros(len(content), bool)
        if self._token_bytes is not None:
            np.cumsum(self._token_bytes[content.values], out=ends[1:])
            spelled_out = np.diff(ends[content.offsets]) == utf8_of(texts).lengths
        byte_spans: list[Span] = []
        token_spans: list[Span] = []
        bases = ends[content.offsets].tolist()
        for row, (text, spans) in enumerate(rendered):
            if spelled_out[row]:
                for start, stop in spans:
                    if not text.isascii():
                        start, stop = len(text[:start].encode()), len(text[:stop].encode())
                    byte_spans.append((bases[row] + start, bases[row] + stop))
            elif spans:
                tokens = np.array(self.encoder.spec.reference.character_spans(text), np.int64).reshape(-1, 2)
                first = content.offsets[row]
                for start, stop in spans:
                    token_spans.append((first + (tokens[:, 1] <= start).sum(), first + (tokens[:, 0] < stop).sum()))
        starts, stops = np.array(byte_spans, np.int64).reshape(-1, 2).T
        located = np.stack([np.searchsorted(ends, starts, "right") - 1, np.searchsorted(ends, stops)], 1)
        located = np.concatenate([located[starts < stops], np.array(token_spans, np.int64).reshape(-1, 2)])
        changes = np.zeros(len(ends), np.int8)
        np.add.at(changes, located[:, 0], 1)
        np.add.at(changes, located[:, 1], -1)
        return (np.cumsum(changes[:-1], dtype=np.int8) > 0).view(np.uint8)
