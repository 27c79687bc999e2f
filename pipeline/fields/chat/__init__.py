"""`chat`: a conversation in its model's template, with loss on what the model has to generate."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from msgspec.structs import replace

from pipeline.config.settings import Problem, doc
from pipeline.errors import ConfigError
from pipeline.fields.base import Encoded
from pipeline.fields.chat.conversation import (
    FRAME,
    REASONING,
    Columns,
    Conversation,
    conversation_of,
    without_nulls,
    without_replies,
)
from pipeline.fields.chat.cutting import opening_tokens, prompt_excess, without_start
from pipeline.fields.chat.supervision import supervised_tokens
from pipeline.fields.chat.template import Rendered
from pipeline.fields.chat.template_files import Templates
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import SURROGATE, BadValue, is_missing, note_missing
from pipeline.ragged import Ragged, to_strings, utf8_of
from pipeline.sources.rows import Rows, as_list
from pipeline.storage.layout import OWN_TEMPLATE, Layout
from pipeline.tokenization.settings import Pretrained

_NOTHING = Rendered("", [])
_LOST_REASONING = "earlier replies have reasoning that the chat template drops. To train on it too, set train_on: each."
_FRAMED_REASONING = "conversations have reasoning that the chat template has no place for. It is in <think> tags."


@dataclass
class _Whole:
    """A block's conversations before any cut. Under `train_on: each`, a row has several."""

    encoded: Encoded
    rows: np.ndarray  # of each conversation
    ids: Ragged
    supervised: Ragged


class Chat(TokenizedField):
    """`f_ids`, `f_mask`, `f_lengths`, and `labels` unless it is a prompt alone."""

    class Settings(TokenizedField.Settings, frozen=True, kw_only=True):
        prompt: Annotated[
            str | list[str] | None, doc("Instead of `column`: the user's text in one or more columns, or turns.")
        ] = None
        completion: Annotated[
            str | None, doc("The column of the reply to `prompt`. Without it, rows end with the generation prompt.")
        ] = None
        system: Annotated[str | None, doc("The column with the system prompt. Rows may lack it.")] = "system"
        history: Annotated[str | None, doc("The column with the turns before `prompt`. Rows may lack it.")] = "history"
        tools: Annotated[str | None, doc("The column with tool definitions. Rows may lack it.")] = "tools"
        template: Annotated[str | None, doc("A Jinja file. Default: the tokenizer's own chat template.")] = None
        variables: Annotated[dict[str, Any], doc("For the template, such as `{enable_thinking: false}`.")] = {}
        train_on: Annotated[
            Literal["all", "last", "each"], doc("Which replies carry loss. `each` makes an example of every reply.")
        ] = "all"
        reasoning: Annotated[Literal["keep", "drop"], doc("`drop` trains on the answers alone.")] = "keep"
        pad_side: Annotated[
            Literal["right", "left"] | None, doc("Default: left for a prompt alone, and otherwise right.")
        ] = None  # type: ignore[assignment]

    settings: Settings
    stays_whole = holds_the_gil = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        own = self.settings
        prompts = [own.prompt] if isinstance(own.prompt, str) else own.prompt or []
        turns = own.completion if prompts else super().columns[0]
        sides = (
            None if name in (*prompts, turns) else name for name in (own.system, prompts and own.history, own.tools)
        )
        self._columns = Columns(prompts, turns, *(name or None for name in sides))
        self.can_be_packed = turns is not None

    @property
    def columns(self) -> list[str]:
        return [*self._columns.prompts[:1], *filter(None, [self._columns.turns])]

    @property
    def side_columns(self) -> list[str]:
        return [*self._columns.prompts[1:], *filter(None, self._columns[2:])]

    @property
    def makes_windows(self) -> bool:
        return super().makes_windows or self.settings.train_on == "each"

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        settings = self.settings
        if settings.column if settings.prompt else settings.completion:
            yield "", "give either `column`, or `prompt` with or without `completion`."
        if not isinstance(self.tokenizer, Pretrained):
            yield ".tokenizer", "a chat field needs its model's tokenizer: {kind: pretrained, name: ...}."
        if taken := settings.variables.keys() & {"messages", "add_generation_prompt"}:
            yield f".variables.{min(taken)}", "prepad sets this itself."
        if self.makes_windows and (not self._columns.turns or len(self._partners) > 1):
            yield "", "a prompt alone, or a pair, is one example. Leave out overflow: window and train_on: each."

    def resolved(self) -> Any:
        side = self.settings.pad_side or ("right" if self._columns.turns else "left")
        return replace(super().resolved(), pad_side=side)

    def encoding_settings(self) -> Any:
        return replace(super().encoding_settings(), template=None)

    def input_files(self) -> list[str]:
        return [self.settings.template] if self.settings.template else []

    def saved_tokenizer(self, files: dict[str, bytes]) -> dict[str, bytes]:
        template = self.settings.template
        return files | ({self.name + OWN_TEMPLATE: (self.context.root / template).read_bytes()} if template else {})

    @property
    def input_columns(self) -> list[str]:
        return self._columns.prompts or self.columns

    def holdout_values(self, rows: Rows) -> list[list[Any]]:
        if self._columns.prompts:
            return [as_list(rows.columns[column]) for column in self._columns.prompts]
        return [list(map(without_replies, as_list(rows.columns[self.columns[0]])))]

    def outputs(self) -> Layout:
        return self.with_loss_mask(super().outputs()) if self._columns.turns else super().outputs()

    @property
    def _partners(self) -> list["Chat"]:
        """The fields that answer the same prompt, as the two of a preference pair do. It is one of them."""
        fields = (field for field in self.context.fields.values() if isinstance(field, Chat))
        return [field for field in fields if field is self or (field._prompt_of_pair or False) == self._prompt_of_pair]

    @property
    def _prompt_of_pair(self) -> Any:
        if self._columns.prompts:
            return self._columns.prompts if self._columns.turns else None
        return "the turns before the last" if self.settings.train_on == "last" else None

    @cached_property
    def _templates(self) -> Templates:
        own = self.settings.template  # A built dataset has a copy.
        path = self.encoder.files.get(self.name + OWN_TEMPLATE) or self.context.root / own if own else None
        return Templates(self.name, self.encoder, path, self.settings.variables)

    def encode(self, rows: Rows, done: Mapping[str, Encoded]) -> Encoded:
        first = self._partners[0].name
        wholes = done[first].shared if first in done else {each.name: each._whole(rows) for each in self._partners}
        whole: _Whole = wholes[self.name]
        encoded, ids, flags, limit = whole.encoded, whole.ids, whole.supervised, self.limit()
        encoded.shared, own = wholes, Encoded(missing={n for n, row in enumerate(whole.rows) if row in encoded.missing})
        is_prompt = not self._columns.turns
        if limit and self.truncates and (is_prompt or len(wholes) > 1):
            limit = min(each.limit() or limit for each in self._partners)
            pairs = [each.supervised for each in wholes.values()]
            excess = np.maximum(ids.lengths - limit, 0) if is_prompt else prompt_excess(pairs, limit)
            kept, own.truncated = opening_tokens(ids, self.vocabulary.bos_id), excess > 0
            ids, flags = without_start(ids, kept, excess), without_start(flags, kept, excess)
        if is_prompt:
            own.arrays[f"{self.name}_ids"] = self.fit(ids, own).apply(ids)
        else:
            self.fit_with_loss_mask(ids, flags, own, "no assistant turn")
        encoded.take_over(own, whole.rows, len(rows), has_windows=self.makes_windows)
        return encoded

    def _whole(self, rows: Rows) -> _Whole:
        encoded = Encoded()
        by_row = list(self._rendered(rows, encoded))
        rendered = [each for own in by_row for each in own]
        try:
            texts = to_strings([each.text for each in rendered])
        except UnicodeEncodeError:
            for row, own in enumerate(by_row):
                if any("\ud800" <= character <= "\udfff" for each in own for character in each.text):
                    encoded.reject(row, f"the conversation {SURROGATE}")
                    by_row[row] = [_NOTHING]
            rendered = [each for own in by_row for each in own]
            texts = to_strings([each.text for each in rendered])
        ids, owners = self.ids_of(texts), np.repeat(np.arange(len(rows)), list(map(len, by_row)))
        for row, each in zip(owners.tolist(), rendered, strict=True):
            encoded.count(_LOST_REASONING, row, each.lost_reasoning)
        return _Whole(encoded, owners, ids, supervised_tokens(self.encoder, rendered, utf8_of(texts).lengths, ids))

    def _rendered(self, rows: Rows, encoded: Encoded) -> Iterator[list[Rendered]]:
        """One or more for each row."""
        required, names = self.columns, [*self.columns, *self.side_columns]
        columns = (as_list(rows.columns[name]) for name in names)
        for row, values in enumerate(zip(*columns, strict=True)):
            record = dict(zip(names, map(without_nulls, values) if rows.has_filled_keys else values, strict=True))
            if absent := [column for column in required if is_missing(record[column])]:
                note_missing(encoded, row, absent[0], self.settings.optional)
                yield [_NOTHING]
                continue
            templates = self._templates
            try:
                conversation = conversation_of(record, self._columns)
                template = templates.for_tools if conversation.tools else templates.plain
                examples = self._examples(conversation)
                if not template.style.reasoning and any(
                    REASONING in m and FRAME not in m for m in examples[-1].messages
                ):
                    encoded.count(_FRAMED_REASONING, row)
                yield list(map(template.render, examples)) if conversation.messages else [_NOTHING]
            except (BadValue, ConfigError, RecursionError) as problem:
                encoded.reject(row, str(problem) if isinstance(problem, ConfigError) else f"the conversation {problem}")
                yield [_NOTHING]

    def _examples(self, conversation: Conversation) -> list[Conversation]:
        messages, replies, train_on = conversation.messages, conversation.replies, self.settings.train_on
        if self.settings.reasoning == "drop":
            messages = [{key: own for key, own in each.items() if key not in (REASONING, FRAME)} for each in messages]
            conversation = conversation._replace(messages=messages)
        if train_on == "all" or not replies:
            return [conversation]
        chosen = replies if train_on == "each" else replies[-1:]
        return [conversation._replace(messages=messages[: reply + 1], replies=[reply]) for reply in chosen]
