"""A conversation as its model's template prints it, with the stretches that the model has to generate.

Tracing takes a rendering for each reply. So it is done once for each shape of conversation, on stand-in texts. A real
conversation is rendered once, and has its borders at the same occurrences of the template's tokens. It is traced
itself only if anything about it is not as expected.
"""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from pipeline.errors import quoted
from pipeline.fields.chat.conversation import CALLS, FRAME, REASONING, Conversation, Message
from pipeline.fields.chat.sandbox import Renderer, Span
from pipeline.fields.chat.style import CALL, RESULT, TOOLS, style_of
from pipeline.fields.chat.tracing import MARK, Trace, Tracer, lost, untraceable
from pipeline.fields.values import BadValue

_WAYS_TO_KEEP_REASONING = (
    "If it needs a switch, give that as in variables: {enable_thinking: true}. If turns follow the reply, set "
    "train_on: each. Set reasoning: drop to train without it"
)


class Rendered(NamedTuple):
    text: str
    spans: list[Span]  # to supervise, in characters
    lost_reasoning: int = 0  # in how many of the earlier replies


class _Border(NamedTuple):
    """The end of one occurrence of a piece of the template's text."""

    anchor: str
    occurrence: int


class _Outline(NamedTuple):
    """Where the assistant's turns lie in all conversations of one shape."""

    counts: dict[str, int]  # of each anchor
    turns: list[tuple[int, _Border, _Border, int | None]]  # For a plain turn, with the template's characters in it.
    ending: str
    lost_reasoning: list[int]


def _shape_of(message: Message) -> Any:
    has_text = bool(message["content"].strip())
    if len(message) == 2:
        return message["role"] if has_text else (message["role"], False, False, None, 0)
    return message["role"], has_text, REASONING in message, message.get(FRAME), len(message.get(CALLS, ()))


def _stand_in(shape: Any) -> Message:
    role, has_text, has_reasoning, frame, calls = (shape, True, False, None, 0) if isinstance(shape, str) else shape
    message = {"role": role, "content": "x" * has_text, REASONING: "x" * has_reasoning, FRAME: frame}
    message |= {CALLS: CALL[CALLS] * calls, "name": role == "tool" and RESULT["name"]}
    return {key: value for key, value in message.items() if value or key == "content"}


def _holds(text: str, piece: str) -> bool:
    """As it is, as JSON spells it, or with other white space."""
    if (piece := piece.strip()) in text:
        return True
    spellings = piece, json.dumps(piece, ensure_ascii=False)[1:-1], json.dumps(piece)[1:-1]
    text = "".join(text.split())
    return any("".join(spelling.split()) in text for spelling in spellings)


class ChatTemplate:
    """One template, with its variables and its tokenizer's added tokens."""

    def __init__(self, source: str, variables: Mapping[str, Any], added_tokens: Sequence[str]) -> None:
        self._render = Renderer(source, variables)
        self.style = style_of(self._render)
        self._tracer = Tracer(self._render, self.style, added_tokens, variables.get("eos_token"))
        self._outline = lru_cache(4096)(self._outline_of)

    def render(self, conversation: Conversation) -> Rendered:
        messages, replies, tools, is_prompt = conversation
        text, marked = self._render.with_markers(self.style.applied(messages), tools, prompt=is_prompt)
        outline = self._outline(tuple(map(_shape_of, messages)), bool(tools), is_prompt)
        if outline and (spans := _spans_by_outline(outline, text + outline.ending, messages)) is not None:
            ending, lost_reasoning = outline.ending, outline.lost_reasoning
        else:
            _, spans, ending, lost_reasoning = _without_marks(self._tracer.trace(conversation), text, replies)
        if replies and replies[-1] in lost_reasoning:
            raise lost("reasoning in its last reply", _WAYS_TO_KEEP_REASONING)
        _require_texts(conversation, text, lost_reasoning)
        lost_count = len(set(lost_reasoning).intersection(replies)) if lost_reasoning else 0
        if not marked or is_prompt:
            return Rendered(text + ending, [spans[reply] for reply in replies], lost_count)
        turns, starts = list(spans), [start for start, _ in spans.values()]
        own = [span for span in marked if turns and turns[max(bisect_left(starts, span[1]) - 1, 0)] in replies]
        return Rendered(text, own, lost_count)

    def _outline_of(self, shapes: tuple[Any, ...], has_tools: bool, is_prompt: bool) -> _Outline | None:
        messages = list(map(_stand_in, shapes))
        try:
            trace = self._tracer.trace(Conversation(messages, [], TOOLS if has_tools else None, is_prompt))
        except BadValue:
            return None

        def border(at: int) -> _Border:
            return _Border(anchor := self._tracer.anchor(trace.text, at), trace.text.count(anchor, 0, at))

        turns = []
        for number, (start, end) in trace.spans.items():
            own = len(MARK.sub("", trace.text[start:end])) - 1 if isinstance(shapes[number], str) else None
            turns.append((number, border(start), border(end), own))
        counts = {each.anchor: trace.text.count(each.anchor) for _, *both, _ in turns for each in both}
        return None if "" in counts else _Outline(counts, turns, trace.ending, trace.lost_reasoning)


def _spans_by_outline(outline: _Outline, text: str, messages: list[Message]) -> dict[int, Span] | None:
    """None if a text holds an anchor itself, or has made the template print something else."""
    before = {}
    for anchor, count in outline.counts.items():
        before[anchor] = list(accumulate(map(len, text.split(anchor))))
        if len(before[anchor]) != count + 1:
            return None
    spans = {}
    for number, (opening, nth_opening), (stop, nth_stop), own in outline.turns:
        start = before[opening][nth_opening - 1] + nth_opening * len(opening)
        end, content = before[stop][nth_stop - 1] + nth_stop * len(stop), messages[number]["content"]
        if own is not None and end - start - own != len(content) and end - start - own != len(content.strip()):
            return None
        spans[number] = start, end
    return spans


def _without_marks(trace: Trace, text: str, replies: list[int]) -> Trace:
    if MARK.sub("", trace.text) != text + trace.ending:
        raise untraceable(next(iter(replies), 0))

    def place(at: int) -> int:
        return len(MARK.sub("", trace.text[:at]))

    return trace._replace(spans={number: (place(start), place(end)) for number, (start, end) in trace.spans.items()})


def _require_texts(conversation: Conversation, text: str, lost_reasoning: list[int]) -> None:
    """A mark shows that a text is printed, but not that all of it is."""
    for number, message in enumerate(conversation.messages):
        role = message["role"]
        if role != "system" and message["content"] not in text and not _holds(text, message["content"]):
            raise lost(f"text in turn {number + 1}, in {quoted(message['content'])}")
        if len(message) == 2:
            continue
        if REASONING in message and number not in lost_reasoning and not _holds(text, message[REASONING]):
            raise lost(f"reasoning in turn {number + 1}", _WAYS_TO_KEEP_REASONING)
        for call in message.get(CALLS, ()):
            if not all(_holds(text, key) for key in (call["function"]["name"], *call["function"]["arguments"])):
                raise lost(f"arguments of a tool call in turn {number + 1}")
    if not all(_holds(text, tool["function"]["name"]) for tool in conversation.tools or ()):
        raise lost("tool definitions", "Set tools: null to train without them")
