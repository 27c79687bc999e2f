"""The ways people store conversations, read into one form.

A message is a dict with `role` and `content`, which is a string. An assistant's may have `reasoning_content`, and
`tool_calls` as OpenAI lays them out, but with the arguments as an object.
"""

import json
import re
from typing import Any, NamedTuple

from pipeline.errors import quoted
from pipeline.fields.values import BadValue, is_missing, scalar_text, spelled_list

Message = dict[str, Any]
REASONING, CALLS = "reasoning_content", "tool_calls"
FRAME = "_frame"  # the text before and after reasoning that stood inside the content
UNTRAINED = "_untrained"

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "prompter": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "ipython", "function_response", "tool_response"], "tool"),
}
_PLAIN_ROLES = frozenset(["system", "user", "assistant"])
_FLAGS = ("weight", "loss_weight", "train", "trainable", "loss_mask", "loss")
_REASONING_KEYS = (REASONING, "reasoning", "thinking")
_INLINE = re.compile(r"(\s*<think>\n*|)(.*?)(\n*</think>\n*)(.*)", re.DOTALL)


class Conversation(NamedTuple):
    messages: list[Message]
    replies: list[int]  # the messages to supervise
    tools: list[Any] | None = None
    is_prompt: bool = False  # The model's turn comes next.


class Columns(NamedTuple):
    """Where a record has each part of its conversation."""

    prompts: list[str]
    turns: str | None  # all of them or, after a prompt, the completion
    system: str | None = None
    history: str | None = None
    tools: str | None = None


def without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all others, with null. A default that is null is lost with them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _parsed(value: Any) -> Any:
    """An object or a list that may be spelled as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return spelled_list(value)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        return "" if is_missing(value) else scalar_text(value)
    return "".join(map(_part_text, value))


def _part_text(part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text", *_REASONING_KEYS):
        part = next((part[key] for key in ("text", "value", "content", "thinking") if part.get(key) is not None), None)
    if not isinstance(part, str | list):
        raise BadValue("has a content part that is not text.\nRemove such rows in a transform.")
    return _text(part)


def _calls(value: Any) -> list[dict[str, Any]]:
    given, calls = _parsed(value), []
    for call in map(_parsed, given if isinstance(given, list) else [given]):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadValue(f"has the tool call {quoted(call)}.\nA call needs a `name`, and its `arguments`.")
        arguments = _parsed(function.get("arguments", function.get("parameters")) or {})
        if not isinstance(arguments, dict):
            raise BadValue(f"has a call with the arguments {quoted(arguments)}.\nThey must be a JSON object.")
        own_id = {"id": call["id"]} if call.get("id") else {}
        calls.append(own_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _is_trained(flag: str, value: Any) -> bool:
    if value not in (0, 1):
        raise BadValue(f"has a turn with {flag} {quoted(value)}.\nA turn is trained on or not: give 1 or 0.")
    return bool(value)


def _reply(message: Message, content: Any) -> Message:
    """Completes an assistant's message."""
    thoughts = [message.pop(key) for key in _REASONING_KEYS if key in message]
    if isinstance(content, list):
        thoughts += [part for part in content if isinstance(part, dict) and part.get("type") in _REASONING_KEYS]
        content = [part for part in content if part not in thoughts]
    reasoning, message["content"] = "\n".join(dict.fromkeys(filter(None, map(_part_text, thoughts)))), _text(content)
    if not reasoning and "</think>" in message["content"] and (inline := _INLINE.fullmatch(message["content"])):
        reasoning, message["content"], message[FRAME] = inline[2], inline[4], (inline[1], inline[3])
    if reasoning:
        message[REASONING] = reasoning
    if calls := message.pop(CALLS, None) or message.pop("function_call", None):
        message |= {CALLS: _calls(calls)} if _parsed(calls) else {}
    if not all([_is_trained(flag, message.pop(flag)) for flag in _FLAGS if flag in message]):  # noqa: C419 (pops all)
        message[UNTRAINED] = True
    return message


def _message(turn: Any) -> Message:
    if type(turn) is dict and len(turn) == 2 and type(content := turn.get("content")) is str:
        role = turn.get("role")
        if type(role) is str and role in _PLAIN_ROLES and "</think>" not in content:
            return turn
    turn = _parsed(turn)
    if not isinstance(turn, dict) or not ("role" in turn or "from" in turn):
        raise BadValue(f"has the turn {quoted(turn)}.\nA turn needs `role` and `content`, or `from` and `value`.")
    # Templates test for a key, so one that is null must go.
    message = {key: value for key, value in turn.items() if value is not None}
    given = str(message.pop("from", message.get("role"))).strip().lower()
    if given not in _ROLES:
        problem = f"has the unknown role {quoted(given)}."
        raise BadValue(f"{problem}\nMap it to system, user, assistant or tool in a transform.")
    message["role"], content = _ROLES[given], message.pop("value", message.get("content"))
    if given in ("function_call", "tool_call"):
        inline = _INLINE.fullmatch(content) if isinstance(content, str) else None
        message |= {CALLS: inline[4], REASONING: inline[2]} if inline else {CALLS: content}
        content = ""
    if content is None and not message.keys() & {CALLS, "function_call", *_REASONING_KEYS}:
        raise BadValue(f"has a turn of the {message['role']} with no content.\nFill it in, or remove the turn.")
    if message["role"] == "assistant":
        return _reply(message, content)
    is_object = message["role"] == "tool" and isinstance(content, dict)
    return message | {"content": json.dumps(content, ensure_ascii=False) if is_object else _text(content)}


def _messages(value: Any) -> list[Message]:
    turns = spelled_list(value) if isinstance(value, str) else value
    if isinstance(turns, str) and turns.startswith("\n\nHuman: "):  # a transcript, as in Anthropic's preference data
        pieces = re.split("\n\n(Human|Assistant): ?", turns)
        turns = [{"from": role, "value": text} for role, text in zip(pieces[1::2], pieces[2::2], strict=True)]
    if not isinstance(turns, list):
        problem = f"should be a list of turns, but is {quoted(value)}."
        raise BadValue(f"{problem}\nFor plain columns, use prompt and completion.")
    return list(map(_message, turns))


def is_turn(value: Any) -> bool:
    value = _parsed(value) if isinstance(value, str) and value.startswith("{") else value
    return isinstance(value, dict) and (
        ("role" in value and bool(value.keys() & {"content", CALLS})) or value.keys() >= {"from", "value"}
    )


def _turns_in(value: Any) -> list[Message] | None:
    """None for text. A table's cell may spell a list of turns; any other list in it is text for the model."""
    if isinstance(value, str):
        value = spelled_list(value) if value.startswith("[{") else None
    turns = [value] if isinstance(value, dict) else value
    return _messages(turns) if isinstance(turns, list) and turns and all(map(is_turn, turns)) else None


def without_replies(value: Any) -> Any:
    """The text of a conversation's other turns."""
    try:
        return [message["content"] for message in _messages(value) if message["role"] != "assistant"]
    except BadValue:  # It is refused when it is encoded.
        return value


def _history(value: Any) -> list[Message]:
    """Turns, or Alpaca's pairs of a prompt and its reply."""
    if is_missing(value) or not (pairs := _parsed(value)):
        return []
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        roles = ("user", "assistant")
        return [_message({"role": roles[n], "content": text}) for pair in pairs for n, text in enumerate(pair)]
    if (turns := _turns_in(pairs)) is None:
        raise BadValue(f"has the history {quoted(value)}.\nGive pairs of a prompt and a reply, or set history: null.")
    return turns


def _tools(value: Any) -> list[Any] | None:
    if is_missing(value) or not (given := _parsed(value)):
        return None
    tools = list(map(_parsed, given if isinstance(given, list) else [given]))
    tools = [{"type": "function", "function": t} if isinstance(t, dict) and "function" not in t else t for t in tools]
    for function in (tool["function"] if isinstance(tool, dict) else None for tool in tools):
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            problem = f"has the tools {quoted(value)}."
            raise BadValue(f"{problem}\nThey must be a JSON list of objects with a `name`. Or set tools: null.")
    return tools


def _after_prompt(prompt: list[Message], rest: list[Message]) -> tuple[list[Message], list[Message]]:
    """A completion that repeats its prompt is the whole conversation."""
    if rest[0]["role"] == "assistant" or prompt[-1]["role"] == "assistant" != rest[0]["role"] != prompt[0]["role"]:
        return prompt, rest
    system = [message for message in prompt[:1] if message["role"] == "system"]
    own, theirs = ([(each["role"], each["content"].strip()) for each in some] for some in (prompt[len(system) :], rest))
    for end in range(len(theirs), len(own) - 1, -1):
        if theirs[end - len(own) : end] == own:
            return ([] if rest[0]["role"] == "system" else system) + rest[:end], rest[end:]
    if prompt[-1]["role"] != "user":
        return prompt, rest
    raise BadValue(
        "has a completion that opens with another prompt than its own.\nName the completion alone, in `column`."
    )


def _with_tool_names(messages: list[Message]) -> None:
    """Each result gets the name of the call that it answers."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if CALLS in message and message["role"] == "assistant":
            waiting = list(message[CALLS])
        elif message["role"] == "tool" and waiting:
            call = next((each for each in waiting if each.get("id") == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("name", call["function"]["name"])


def conversation_of(record: dict[str, Any], columns: Columns) -> Conversation:
    """The replies are the assistant's turns, except for those of a prompt and those that are flagged."""
    given: list[Message] = []
    rest: list[Message] = []
    if columns.prompts:
        given = _turns_in(record[columns.prompts[0]]) or [
            {"role": "user", "content": "\n\n".join(filter(None, (_text(record[name]) for name in columns.prompts)))}
        ]
        if columns.turns:
            rest = _turns_in(reply := record[columns.turns]) or [_reply({"role": "assistant"}, reply)]
            given, rest = _after_prompt(given, rest)
        elif given[-1]["role"] == "assistant":
            raise BadValue("is a prompt that ends with the assistant's turn.\nRemove that turn in a transform.")
        given = _history(record[columns.history]) + given if columns.history else given
    elif columns.turns:
        rest = _messages(record[columns.turns])
    if columns.system and (system := _text(record[columns.system])):
        first = next(iter(given + rest), {})
        if first.get("role") != "system":
            given = [{"role": "system", "content": system}, *given]
        elif system.strip() not in first["content"]:
            raise BadValue("has a system turn, and another text in its system column.\nSet system: null.")
    messages = given + rest
    replies = [n for n, each in enumerate(rest, len(given)) if each["role"] == "assistant" and UNTRAINED not in each]
    if max(map(len, messages), default=0) > 2:
        _with_tool_names(messages)
    return Conversation(messages, replies, _tools(record[columns.tools]) if columns.tools else None, not columns.turns)
