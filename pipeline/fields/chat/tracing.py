"""Find what a template prints of a conversation, and which part of that the model has to generate.

Searching for a reply's text would not do: the user may quote it, and the template may trim it. So the conversation is
rendered with a mark in each of its texts. A reply starts where its generation prompt ends, and ends with the first
stop token after its last mark.
"""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipeline.errors import ConfigError
from pipeline.fields.chat.conversation import CALLS, REASONING, Conversation, Message
from pipeline.fields.chat.sandbox import Renderer, Span
from pipeline.fields.chat.style import ANSWER, CALL, QUESTION, RESULT, TOOLS, VALUE, Style
from pipeline.fields.values import BadValue

MARK = re.compile(r"zq(\d+)([a-z]\d*)qz")  # the number of a message or a tool, and which of its texts this is
OTHER_TEMPLATE = "name another template in the field's `template` setting"
_TAG = re.compile(r"<[^<>\s]*>")
_LAST_WORD = re.compile(r"(?:\s|>[^<>\s]*<)*")  # on reversed text: what follows it


class Trace(NamedTuple):
    text: str  # with the marks
    spans: dict[int, Span]  # of each turn of the assistant
    ending: str  # a stop token that the template leaves out after the last turn; the text has it
    lost_reasoning: list[int]  # the turns whose reasoning it does not print


def _mark(text: str, number: int, which: str) -> str:
    """After the last word, as templates trim a text and look at its first and last tags."""
    at = len(text) - len(_LAST_WORD.match(text[::-1])[0]) or len(text.rstrip())  # type: ignore[index]
    return f"{text[:at]}zq{number}{which}qz{text[at:]}" if at else text


def _renamed(call: dict[str, Any], number: int, which: str) -> dict[str, Any]:
    return call | {"function": call["function"] | {"name": _mark(call["function"]["name"], number, which)}}


def _marked(message: Message, number: int) -> Message:
    marked = message | {key: _mark(message[key], number, key[0]) for key in ("content", REASONING) if key in message}
    calls = [_renamed(call, number, f"f{n}") for n, call in enumerate(message.get(CALLS, ()))]
    return marked | {CALLS: calls} if calls else marked


def lost(what: str, way_out: str = "Leave such rows out in a transform") -> BadValue:
    return BadValue(f"has {what}, which this chat template does not print.\n{way_out}, or {OTHER_TEMPLATE}.")


def untraceable(number: int) -> BadValue:
    problem = f"is printed by a template that does not show which text is the assistant's in turn {number + 1}."
    return BadValue(f"{problem}\nJoin replies that follow one another in a transform, or {OTHER_TEMPLATE}.")


def _between(text: str, first: str, second: str | None = None) -> str:
    rest = text.partition(first)[2]
    return rest.partition(second)[0] if second else rest


class Tracer:
    """Traces conversations through one template."""

    def __init__(self, render: Renderer, style: Style, added_tokens: Sequence[str], eos: str | None) -> None:
        self._render, self._style, self._eos = render, style, eos
        tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        question, answer = QUESTION["content"], ANSWER["content"]
        try:
            exchange = render(style.applied([QUESTION, ANSWER]))
        except BadValue as problem:
            raise ConfigError(f"A plain exchange of user and assistant {problem}") from None
        longer = self._sample(ANSWER, QUESTION, ANSWER | {"content": "x"})
        own, ahead = _between(exchange, answer), _between(longer, answer, question)
        if exchange.count(answer) != 1 or question not in exchange or not (own or ahead):
            raise ConfigError(
                f"This chat template does not show which text is the assistant's.\nPlease {OTHER_TEMPLATE}."
            )
        # A template that has no generation prompt would have a model write its own header.
        prompt, lead = _between(self._sample(prompt=True), question), _between(exchange, question, answer)
        lacks_prompt = prompt == _between(self._sample(), question) and lead.startswith(prompt)
        self.header = lead[len(prompt) :] if lacks_prompt and lead[len(prompt) :].strip() else ""
        earlier = _between(longer, question, answer) or lead
        self._opening = self.anchor(earlier, self._shared(prompt + self.header, earlier))
        self._stops, self._last_stop = self._stops_of_a_reply(own, ahead)
        self._call_stop = self._stop_of_a_call(closes_turns=bool(self._token.search(own)))

    def _sample(self, *messages: Message, tools: Any = None, prompt: bool = False) -> str:
        return self._render.attempt(self._style.applied([QUESTION, *messages]), tools, prompt=prompt)

    def _stops_of_a_reply(self, own: str, ahead: str) -> tuple[list[str], str]:
        """From what follows a last reply, and one that the user answers. With the stop to add where none is printed."""
        in_own, in_ahead, eos = self._token.findall(own), self._token.findall(ahead), self._eos
        if eos in in_own and eos in in_ahead:
            stops = []
        elif in_own and ahead.startswith(own):
            stops = in_own[-1:]
        else:  # GLM closes no turn. It stops at the token that opens the next.
            stops = in_ahead[:1] + in_own[:1]
        stops += filter(None, [eos, not in_ahead and (ahead.rstrip() or ahead)])
        return stops, stops[0]

    def _stop_of_a_call(self, *, closes_turns: bool) -> str | None:
        """None where it is that of a reply."""
        own = _between(self._sample(CALL, tools=TOOLS), VALUE)
        ahead = _between(self._sample(CALL, RESULT, ANSWER, tools=TOOLS), VALUE, RESULT["content"])
        if any(stop in ahead for stop in self._stops):
            return None
        shared = self._shared(own, ahead)
        closing = self._token.findall(own)[-1:] if closes_turns and shared == len(own) else []
        return next(iter(closing + self._token.findall(ahead, shared)), None)

    def _shared(self, first: str, second: str) -> int:
        """The length of their common start, which does not end inside a token or a tag."""
        length = len(os.path.commonprefix([first, second]))  # noqa: RUF071 (by character is meant)
        atoms = (atom for pattern in (self._token, _TAG) for atom in pattern.finditer(first))
        return min((atom.start() for atom in atoms if atom.start() < length < atom.end()), default=length)

    def anchor(self, text: str, border: int) -> str:
        """The template's own text that ends at a border, from its last token on."""
        literal = MARK.split(text[:border])[-1]
        return literal[max((token.start() for token in self._token.finditer(literal)), default=0) :]

    def trace(self, conversation: Conversation) -> Trace:
        marked = [_marked(message, number) for number, message in enumerate(conversation.messages)]
        tools = [_renamed(tool, number, "t") for number, tool in enumerate(conversation.tools or ())]
        messages = self._style.applied(marked)
        text = self._render(messages, tools, prompt=conversation.is_prompt)
        lost_reasoning = _require_marks(text, marked, tools)
        if conversation.is_prompt:
            return Trace(text + self.header, {}, self.header, [])
        spans: dict[int, Span] = {}
        ending, end = "", 0
        for number in (number for number, message in enumerate(marked) if message["role"] == "assistant"):
            follows_other = number > 0 and marked[number - 1]["role"] != "assistant"
            prompt = self._render.attempt(messages[:number], tools, prompt=True) if follows_other else ""
            start = self._start(text, prompt + self.header if prompt else "", number, end)
            call_stop = self._call_stop if CALLS in marked[number] else None
            if not (end := self._end(text, start, number, [*filter(None, [call_stop]), *self._stops])):
                if number < len(marked) - 1:
                    raise untraceable(number)
                ending = call_stop or self._last_stop
                end = len(text := text + ending)
            spans[number] = start, end
        return Trace(text, spans, ending, lost_reasoning)

    def _start(self, text: str, prompt: str, number: int, earliest: int) -> int:
        """An earlier turn may lack the end of its generation prompt, such as an opening <think>."""
        for mark in reversed(list(MARK.finditer(prompt))):
            if (at := text.rfind(mark[0]) + len(mark[0])) >= len(mark[0]):
                return at + self._shared(prompt[mark.end() :], text[at:])
        own = next((mark.start() for mark in MARK.finditer(text, earliest) if _owner(mark) >= number), len(text))
        if (at := text.rfind(self._opening, earliest, own)) < 0 or not self._opening:
            raise untraceable(number)
        return at + len(self._opening)

    def _end(self, text: str, start: int, number: int, stops: list[str]) -> int:
        """0 if no stop comes before the next message."""
        after, limit, seen = start, len(text), set[str]()
        for mark in MARK.finditer(text, start):
            if _owner(mark) > number:
                limit = mark.start()
                break
            if _owner(mark) == number and mark[0] not in seen:  # The header of a result may name its call again.
                after, seen = mark.end(), seen | {mark[0]}
        own = f"zq{number}cqz"
        if text.count(own) > 1 or -1 < text.find(own) < start:
            raise untraceable(number)
        found = re.compile("|".join(map(re.escape, stops))).search(text, after, limit)
        return found.end() if found else 0


def _owner(mark: re.Match[str]) -> int:
    return -1 if mark[2] == "t" else int(mark[1])


def _require_marks(text: str, marked: list[Message], tools: list[Any]) -> list[int]:
    """Returns the turns whose reasoning is missing."""
    for number, message in enumerate(marked):
        if any(f"zq{number}f{n}qz" not in text for n in range(len(message.get(CALLS, ())))):
            raise lost(f"a tool call in turn {number + 1}")
    if any(f"zq{number}tqz" not in text for number in range(len(tools))):
        raise lost("tool definitions", "Set tools: null to train without them")
    for number, message in enumerate(marked):
        if message["content"].strip() and f"zq{number}cqz" not in text:
            raise lost(f"the {message['role']}'s text in turn {number + 1}")
    return [n for n, message in enumerate(marked) if message.get(REASONING, "").strip() and f"zq{n}rqz" not in text]
