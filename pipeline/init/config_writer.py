"""A proposal as a commented config."""

import re
from typing import Any

import msgspec
import yaml

from pipeline.config import Read
from pipeline.init.proposal import Proposal
from pipeline.init.splits import split_named

_ADVICE = {
    "text": "other kinds: char, bpe, unigram, wordpiece, {kind: pretrained, name: ...}; max_length truncates",
    "chat": "name the tokenizer of the model that you will train: its chat template is used",
    "label": "classes are sorted; list `classes` to fix their order",
    "tags": "a word's first piece carries its tag; see `align`",
    "audio": "80 log-mel bins at 16 kHz; for Whisper or wav2vec2, set features: pretrained and its `name`",
}


def _flow(value: Any) -> str:
    """YAML on one line, in which any string stays a string."""
    # As an item of a list, a lone value needs no document marker.
    return yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, sort_keys=False, allow_unicode=True, width=2**31
    )[1:-2]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        """PyYAML would leave 1e3 bare, which YAML 1.2 reads as a number, and would print control characters."""
        is_plain = data.isprintable() and not re.match(r"[-+.\d]", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.allow_unicode = text.isprintable()
        super().write_double_quoted(text, split)
        self.allow_unicode = True


_Dumper.add_representer(str, _Dumper.represent_str)


def config_text(name: str, proposal: Proposal) -> str:
    kinds = [settings["type"] for settings in proposal.fields.values()]
    defaults = msgspec.to_builtins(Read())
    read = {key: value for key, value in msgspec.to_builtins(proposal.read).items() if value != defaults[key]}
    lines = ["# Build with `prepad build`. Paths are relative to the folder that you run it in.", "datasets:"]
    lines += [f"  {_flow(name)}:  # built into results/{name}/", "    splits:"]
    lines += [f"      {_flow(split)}: {_flow(files)}" for split, files in proposal.splits.items()]
    lines += [f"      # files not used: {_flow(proposal.ignored[:10])}"] if proposal.ignored else []
    if "train" in proposal.splits and not any(split_named(split) == "valid" for split in proposal.splits):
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
        *([f"      distinct: {_flow(proposal.distinct)}  # for in-batch negatives"] if proposal.distinct else []),
        "      oversize: alone  # a longer example gets a batch of its own",
        "    shards: {format: arrow}  # or pt",
    ]
    return "\n".join(lines) + "\n"
