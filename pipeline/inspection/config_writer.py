"""A proposal as a commented config."""

import json
import re
from typing import Any

import msgspec

from pipeline.config import Read
from pipeline.inspection.proposal import Proposal

_ADVICE = {
    "text": "other kinds: char, bpe, unigram, wordpiece, {kind: pretrained, name: ...}; max_length truncates",
    "chat": "name the tokenizer of the model that you will train: its chat template is used",
    "label": "classes are sorted; list `classes` to fix their order",
    "tags": "a word's first piece carries its tag; see `align`",
    "audio": "80 log-mel bins at 16 kHz; see `features` and `sample_rate`",
}


def _flow(value: Any) -> str:
    """YAML that keeps any string a string, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and value.lower() not in (
        "null",
        "true",
        "false",
        "yes",
        "no",
        "on",
        "off",
    ):
        return value
    escaped = (
        each if each.isprintable() else f"\\U{ord(each):08x}"
        for each in value.replace("\\", "\\\\").replace('"', '\\"')
    )
    return f'"{"".join(escaped)}"'


def config_text(name: str, proposal: Proposal) -> str:
    kinds = [settings["type"] for settings in proposal.fields.values()]
    defaults = msgspec.to_builtins(Read())
    read = {key: value for key, value in msgspec.to_builtins(proposal.read).items() if value != defaults[key]}
    lines = ["# Build with `prepad build`. Paths are relative to the folder that you run it in.", "datasets:"]
    lines += [f"  {_flow(name)}:  # built into results/{name}/", "    splits:"]
    lines += [f"      {split}: {_flow(files)}" for split, files in proposal.splits.items()]
    if "valid" not in proposal.splits:
        lines.append("    # holdout: {valid: 0.05}  # splits a validation set off train")
    lines += [f"    read: {_flow(read)}"] if read else []
    lines.append("    fields:")
    for number, (field, settings) in enumerate(proposal.fields.items()):
        if settings["type"] in _ADVICE and kinds.index(settings["type"]) == number:
            lines.append(f"      # {_ADVICE[settings['type']]}")
        lines.append(f"      {_flow(field)}: {_flow(settings)}")
    lines += [f"      # columns not used: {_flow(proposal.unused)}"] if proposal.unused else []
    lines += [
        "    batching:",
        f"      max_frames: {20000 if 'audio' in kinds else 8192}  # rows x padded length; see `prepad plan`",
        "      oversize: alone  # a longer example gets a batch of its own",
        "    shards: {format: arrow}  # or pt",
    ]
    return "\n".join(lines) + "\n"
