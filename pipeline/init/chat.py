"""Recognise conversations, instructions, preference pairs and prompts."""

from pathlib import Path
from typing import Any

from pipeline.fields.chat.conversation import is_turn
from pipeline.init.column_kinds import given, kind_of
from pipeline.init.formats import is_conversation
from pipeline.init.sampling import Columns

Settings = dict[str, Any]
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_TEMPLATE = Path(__file__).with_name("tools.jinja")  # That tokenizer's own prints no tools.
_PROMPTS = "prompt", "instruction", "question", "query", "problem"
_COMPLETIONS = "completion", "response", "output", "solution", "answer"
_PAIRS = ("chosen", "rejected"), ("chosen_response", "rejected_response"), ("response_j", "response_k")


def _first(columns: Columns, name: str) -> Any:
    return next(iter(given(columns.get(name, []))), None)


def _is_reply(columns: Columns, name: str) -> bool:
    """Not a class, such as yes or no."""
    first = _first(columns, name)
    is_text = isinstance(first, str) and (name != "answer" or kind_of(name, columns) == "text")
    return is_text or is_turn(first) or is_conversation(first)


def _layout(columns: Columns) -> dict[str, Settings]:
    turns = [name for name in columns if is_conversation(_first(columns, name))]
    prompt = next((name for name in _PROMPTS if _first(columns, name) is not None), None)
    if pair := next((pair for pair in _PAIRS if all(_is_reply(columns, name) for name in pair)), None):
        is_whole = any(name in turns and len(_first(columns, name)) > 1 for name in pair)
        prompt = next((name for name in turns if name not in pair and not is_whole), prompt)
        own = [
            {"prompt": prompt, "completion": name} if prompt else {"column": name, "train_on": "last"} for name in pair
        ]
        return dict(zip(("chosen", "rejected"), own, strict=True))
    completion = next((name for name in _COMPLETIONS if _is_reply(columns, name)), None)
    if turns and turns[0] not in (prompt, completion, "history"):
        return {"chat": {"column": turns[0]}}
    if prompt in turns and completion not in turns and completion not in ("completion", "response"):
        return {"prompt": {"prompt": prompt}}
    if prompt and completion and not (completion == "answer" and columns.keys() & {"passage", "positive"}):
        further = [name for name in ("input", "context") if name in columns and prompt not in turns]
        return {"chat": {"prompt": [prompt, *further] if further else prompt, "completion": completion}}
    is_alone = prompt == "prompt" and not any(kind_of(name, columns) == "label" for name in columns if name != "answer")
    return {"prompt": {"prompt": prompt}} if is_alone and len(columns) > 1 else {}


def _has_tools(columns: Columns) -> bool:
    lists = (value for values in columns.values() for value in values if is_conversation(value))
    turns = (turn for value in lists for turn in value if isinstance(turn, dict))
    return any(value not in ("[]", "null", []) for value in given(columns.get("tools", []))) or any(
        turn.get("tool_calls") or turn.get("from") == "function_call" for turn in turns
    )


def chat_fields(columns: Columns, tokenizer: Settings | None) -> dict[str, Settings]:
    """Empty for other data."""
    fields, shared = _layout(columns), dict[str, Any]()
    shared |= {name.split("_")[0]: name for name in ("system_prompt", "system", "history", "tools") if name in columns}
    if tokenizer is None and fields and _has_tools(columns):
        shared["template"] = TOOL_TEMPLATE.name
    tokenizers = [tokenizer or {"kind": "pretrained", "name": TOKENIZER}, {"kind": "shared", "field": "chosen"}]
    fields = {
        name: {"type": "chat", "tokenizer": own} | fields[name] | shared
        for name, own in zip(fields, tokenizers, strict=False)
    }
    if "chat" in fields and kind_of("label", {"label": [None]} | columns) == "label":  # feedback, as KTO takes it
        fields["label"] = {"type": "label"}
    answers = (name for name in ("answer", "solution", "ground_truth", "reward_model.ground_truth") if name in columns)
    if "prompt" in fields and (answer := next(answers, None)):
        fields["answer"] = {"type": "string", "column": answer}
    return fields
