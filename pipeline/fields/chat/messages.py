"""The ways people store conversations, as one list of messages."""

import json
from typing import Any, NamedTuple

from pipeline.errors import quoted
from pipeline.fields.values import BadValue, is_missing, scalar_text, spelled_list

Message = dict[str, Any]
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}


class Conversation(NamedTuple):
    messages: list[Message]
    replies: list[int]  # the messages to supervise
    tools: list[Any] | None


def _content(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        return "" if is_missing(value) else scalar_text(value)
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in value]
    if not all(isinstance(text, str) for text in texts):
        raise BadValue("has a content part that is not text.\nRemove such rows in a transform.")
    return "".join(texts)


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict) or not ("role" in turn or "from" in turn):
        raise BadValue(f"has the turn {quoted(turn)}.\nA turn needs `role` and `content`, or `from` and `value`.")
    role = turn["role"] if "role" in turn else turn["from"]
    content = turn.get("content", turn.get("value"))
    if len(turn) == 2 and isinstance(content, str) and "content" in turn and turn.get("role") in ("user", "assistant"):
        return turn
    role = str(role).strip().lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise BadValue(
            f"has the unknown role {quoted(role)}.\nMap it to system, user, assistant or tool in a transform."
        )
    if content is None and not turn.get("tool_calls"):
        raise BadValue(f"has a turn of the {role} with no content.\nFill it in, or remove the turn.")
    # Tables give every turn every key, with null where it has none; templates test for the key.
    others = {key: value for key, value in turn.items() if value is not None and key not in ("from", "value")}
    return others | {"role": role, "content": _content(content)}


def _messages(value: Any) -> list[Message]:
    turns = spelled_list(value) if isinstance(value, str) else value
    if not isinstance(turns, list):
        raise BadValue(
            f"should be a list of turns, but is {quoted(value)}.\nFor plain columns, use prompt and completion."
        )
    return list(map(_message, turns))


def without_replies(value: Any) -> Any:
    """The text of a conversation's other turns."""
    try:
        return [message["content"] for message in _messages(value) if message["role"] != "assistant"]
    except BadValue:  # It is refused when it is encoded.
        return value


def _turns_or_text(value: Any) -> Any:
    """A table's cell may spell a list of turns. Any other list in it is text that the model should see."""
    parsed = spelled_list(value) if isinstance(value, str) and value.startswith("[{") else value
    is_turns = isinstance(parsed, list) and all(
        isinstance(each, dict) and each.keys() >= {"role", "content"} for each in parsed
    )
    return parsed if is_turns else value


def _tools(value: Any) -> list[Any] | None:
    if is_missing(value) or not value:
        return None
    try:
        tools = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        tools = None
    if not isinstance(tools, list):
        raise BadValue(f"has the tools {quoted(value)}.\nThey must be a JSON list.")
    return tools or None


def conversation_of(
    record: dict[str, Any], prompt_columns: list[str], column: str, system_column: str | None, tools_column: str | None
) -> Conversation:
    """`column` holds the turns or, after a prompt, the completion."""
    if prompt_columns:
        *prompts, reply = (_turns_or_text(record[name]) for name in (*prompt_columns, column))
        if isinstance(prompts[0], list):
            history = _messages(prompts[0])
        else:
            history = [{"role": "user", "content": "\n\n".join(filter(None, map(_content, prompts)))}]
        rest = _messages(reply) if isinstance(reply, list) else [{"role": "assistant", "content": _content(reply)}]
    else:
        history, rest = [], _messages(record[column])
    system = _content(record[system_column]) if system_column else ""
    if system and [message["role"] for message in (history + rest)[:1]] != ["system"]:
        history = [{"role": "system", "content": system}, *history]
    replies = [
        number
        for number, message in enumerate(rest, len(history))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    return Conversation(history + rest, replies, _tools(record[tools_column]) if tools_column else None)
