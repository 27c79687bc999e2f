"""`chat`: a conversation in its model's template, with loss on the assistant's tokens."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from pipeline.config.settings import Problem, doc
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded
from pipeline.fields.chat.messages import conversation_of, without_replies
from pipeline.fields.chat.template import ChatTemplate, Span
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import SURROGATE, BadValue, is_missing, note_missing
from pipeline.ragged import Ragged, to_strings, utf8_of
from pipeline.sources.rows import Rows, as_list
from pipeline.storage.layout import OWN_TEMPLATE, ArraySpec, Layout, Targets
from pipeline.tokenization.examination import read_bpe
from pipeline.tokenization.settings import Pretrained
from pipeline.tokenization.spec import content_of


class Chat(TokenizedField):
    """`f_ids`, `f_mask`, `f_lengths`, and `labels` on the assistant's tokens."""

    class Settings(TokenizedField.Settings, frozen=True, kw_only=True):
        prompt: Annotated[
            str | list[str] | None, doc("Instead of `column`: the user's turn, in one or more columns.")
        ] = None
        completion: Annotated[str | None, doc("The column of the reply to `prompt`.")] = None
        system: Annotated[str | None, doc("A column with the system prompt; rows may lack it.")] = None
        tools: Annotated[str | None, doc("A column with tool definitions; rows may lack it.")] = None
        template: Annotated[str | None, doc("A Jinja file. Default: the tokenizer's own chat template.")] = None

    settings: Settings
    can_be_packed = stays_whole = holds_the_gil = True

    @property
    def _prompts(self) -> list[str]:
        prompt = self.settings.prompt
        return [prompt] if isinstance(prompt, str) else prompt or []

    @property
    def columns(self) -> list[str]:
        return [*self._prompts[:1], self.settings.completion] if self.settings.completion else super().columns

    @property
    def side_columns(self) -> list[str]:
        return [column for column in (*self._prompts[1:], self.settings.system, self.settings.tools) if column]

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        settings = self.settings
        if bool(settings.prompt) != bool(settings.completion) or (settings.prompt and settings.column):
            yield "", "give either `column`, or both `prompt` and `completion`."
        if not isinstance(self.tokenizer, Pretrained):
            yield ".tokenizer", "a chat field needs its model's tokenizer: {kind: pretrained, name: ...}."

    def encoding_settings(self) -> Any:
        return replace(super().encoding_settings(), template=None)

    def input_files(self) -> list[str]:
        return [self.settings.template] if self.settings.template else []

    def saved_tokenizer(self, files: dict[str, bytes]) -> dict[str, bytes]:
        template = self.settings.template
        return files | ({self.name + OWN_TEMPLATE: (self.context.root / template).read_bytes()} if template else {})

    @property
    def input_columns(self) -> list[str]:
        return self._prompts or self.columns

    def holdout_values(self, rows: Rows) -> list[list[Any]]:
        if self._prompts:
            return [as_list(rows.columns[column]) for column in self._prompts]
        return [list(map(without_replies, as_list(rows.columns[self.columns[0]])))]

    def outputs(self) -> Layout:
        name, layout = self.name, super().outputs()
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
        path = encoder.files.get("chat_template.jinja")
        if self.settings.template:  # A built dataset has its own copy.
            path = encoder.files.get(self.name + OWN_TEMPLATE) or self.context.root / self.settings.template
        try:
            source = path.read_text(encoding="utf-8-sig") if path else encoder.config.get("chat_template")
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
        except FileNotFoundError:
            raise ConfigError(f"This dataset holds no copy of {self.settings.template}.\nBuild it again.") from None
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
        cut = self.fit(content, encoded)
        ids, flags = cut.apply(content), cut.apply(flags)
        # An example's first token has nothing before it to be predicted from.
        encoded.supervised = flags.slices(
            np.arange(len(flags)), np.minimum(flags.lengths, 1), np.maximum(flags.lengths - 1, 0)
        ).row_sums()
        idle = np.bincount(cut.rows, encoded.supervised, len(rows)) == 0
        idle &= self.context.filters
        idle[list(encoded.missing)] = False
        has_reply = np.array([bool(spans) for _, spans in rendered], bool)
        problem = f"{name} has nothing to supervise"
        encoded.leave_out(idle & has_reply, f"{problem}: the prompt fills max_length {self.settings.max_length}")
        encoded.leave_out(idle, f"{problem}: no assistant turn")
        encoded.arrays = {f"{name}_ids": ids, f"{name}_supervised": flags}
        return encoded

    def _render(self, rows: Rows, encoded: Encoded) -> list[tuple[str, list[Span]]]:
        names = [*self.columns, *self.side_columns]
        settings, prompts, columns = self.settings, self._prompts, self.columns
        rendered: list[tuple[str, list[Span]]] = [("", [])] * len(rows)
        for row, values in enumerate(zip(*(as_list(rows.columns[name]) for name in names), strict=True)):
            record = dict(zip(names, values, strict=True))
            if absent := [column for column in columns if is_missing(record[column])]:
                note_missing(encoded, row, absent[0], self.settings.optional)
                continue
            templates = self._templates
            try:
                conversation = conversation_of(record, prompts, columns[-1], settings.system, settings.tools)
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
