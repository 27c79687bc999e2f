"""Templates differ in where they look for a message's parts. Trying each way on a sample tells which one prints."""

import json
import re
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from pipeline.fields.chat.conversation import CALLS, FRAME, REASONING, UNTRAINED, Message
from pipeline.fields.chat.sandbox import Renderer

QUESTION: Message = {"role": "user", "content": "zquestionz"}
ANSWER: Message = {"role": "assistant", "content": "zanswerz"}
RESULT: Message = {"role": "tool", "name": "zfunctionz", "content": "zresultz"}
VALUE = "zvaluez"
CALL: Message = {
    "role": "assistant",
    "content": "",
    CALLS: [{"type": "function", "function": {"name": "zfunctionz", "arguments": {"key": VALUE}}}],
}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "x"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "ztoolz", "description": "x", "parameters": _PARAMETERS}}]

_USUAL_FRAME = "<think>\n", "\n</think>\n\n"
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # the only kind that Mistral's templates take


@dataclass(frozen=True)
class Style:
    """The form in which a template wants its messages."""

    parts: bool = False  # The content is a list.
    reasoning: str | None = None  # the key, or `part`; None puts it into the content, between <think> tags
    arguments_as_text: bool = False
    null_beside_calls: bool = False  # for an empty content
    short_ids: bool = False

    def applied(self, messages: list[Message]) -> list[Message]:
        styled = [self._styled(each) if len(each) > 2 or self.parts else each for each in messages]
        return _with_short_ids(styled) if self.short_ids else styled

    def _styled(self, given: Message) -> Message:
        message, parts = dict(given), []
        reasoning, frame = message.pop(REASONING, ""), message.pop(FRAME, None)
        message.pop(UNTRAINED, None)
        if self.reasoning is None and (reasoning or frame):
            before, after = frame or _USUAL_FRAME
            message["content"] = before + reasoning + after + message["content"]
        elif reasoning and self.reasoning == "part":
            parts = [{"type": "thinking", "thinking": reasoning}]
        elif reasoning:
            message[str(self.reasoning)] = reasoning
        if self.parts or parts:
            message["content"] = [*parts, {"type": "text", "text": message["content"]}]
        if CALLS in message and self.null_beside_calls:
            message["content"] = message["content"] or None
        if CALLS in message and self.arguments_as_text:
            message[CALLS] = [call | {"function": _with_text(call["function"])} for call in message[CALLS]]
        return message


def _with_text(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Calls whose id will not do are numbered, and their results with them."""
    result, waiting, count = [], list[tuple[Any, str]](), 0
    for message in messages:
        if calls := message.get(CALLS):
            ids = [call.get("id") for call in calls]
            waiting = [
                (own, own if _SHORT_ID.fullmatch(str(own)) else f"call{n:05}") for n, own in enumerate(ids, count)
            ]
            message = message | {CALLS: [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]}
            count += len(calls)
        elif message["role"] == "tool" and waiting:
            waiting.remove(pair := next((p for p in waiting if p[0] == message.get("tool_call_id")), waiting[0]))
            message = message | {"tool_call_id": pair[1]}
        result.append(message)
    return result


def style_of(render: Renderer) -> Style:
    def printed(style: Style, *messages: Message, tools: Any = None) -> str:
        return render.attempt(style.applied([QUESTION, *messages]), tools)

    style = Style(parts=ANSWER["content"] not in printed(Style(), ANSWER))
    for ids, null, as_text in product([False, True], repeat=3):
        trial = replace(style, arguments_as_text=as_text, null_beside_calls=null, short_ids=ids)
        text = printed(trial, CALL, RESULT, ANSWER, tools=TOOLS)
        if VALUE in text and f"'key': '{VALUE}'" not in text:  # That is how Python prints an object.
            style = trial
            break
    thought = {REASONING: "zthoughtz"}
    for turn, key in product([ANSWER, CALL], [REASONING, "thinking", "reasoning", "part"]):
        text = printed(trial := replace(style, reasoning=key), turn | thought, tools=TOOLS if turn is CALL else None)
        if "zthoughtz" in text and "'zthoughtz'" not in text and '"zthoughtz"' not in text:
            return trial
    # A template that knows the key has its reasoning switched off, and tags in the content would be foreign to it.
    return replace(style, reasoning=REASONING) if REASONING in render.source else style
