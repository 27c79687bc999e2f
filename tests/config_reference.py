"""docs/config.md, drawn from the config model. `python -m tests.config_reference` writes it."""

import json
from pathlib import Path
from typing import get_args, get_origin

import msgspec

from pipeline.config import model
from pipeline.config.parsing import alternatives, choices
from pipeline.config.settings import tag_of
from pipeline.fields import Field, SequenceField
from pipeline.fields.collection import TYPES, field_class
from pipeline.fields.text import Ctc
from pipeline.tokenization.settings import Tokenizer

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
INTRODUCTION = """# Config reference

This page lists every key of a config, with its default. [recipes.md](recipes.md) has whole configs to start from.

Paths are relative to the working directory. An unknown key or a bad value stops the run before any job, with the key's
path and the nearest valid name. This page is drawn from the settings in the code.
"""
SHARED = {
    Field.Settings: "Every field",
    SequenceField.Settings: "Every sequence field: text, document, choices, chat, tokens, audio and array",
}
TYPE_NAMES = {int: "integer", float: "number", str: "string", bool: "true or false", list: "list", dict: "mapping"}


def row(field):
    description = next(each.description for each in get_args(field.type)[1:] if each.description)
    members = [get_origin(member) or member for member in alternatives(field.type) if member is not type(None)]
    names = [f"`{name}`" for name in choices(field.type)] or dict.fromkeys(
        TYPE_NAMES.get(each, "mapping") for each in members
    )
    default = None if field.default is msgspec.NODEFAULT else msgspec.to_builtins(field.default)
    default = default.get("kind") if isinstance(default, dict) else default
    shown = (
        "required"
        if field.required
        else ""
        if default is None
        else f"`{default if isinstance(default, str) else json.dumps(default)}`"
    )
    return f"| `{field.name}` | {', '.join(names)} | {shown} | {description} |\n"


def section(title, struct, level=2, about=None):
    inherited = {
        name for base in SHARED if base is not struct and issubclass(struct, base) for name in base.__struct_fields__
    }
    rows = "".join(row(field) for field in msgspec.structs.fields(struct) if field.name not in inherited)
    about = f"{about or struct.__doc__}\n\n" if about or struct.__doc__ else ""
    return f"\n{'#' * level} {title}\n\n{about}| key | takes | default | |\n| --- | --- | --- | --- |\n{rows}"


def page():
    tops = {"Top level": model.Config, "A dataset": model.Dataset, "read": model.Read, "batching": model.Batching}
    tops |= {"batching.pack": model.Pack, "shards": model.Shards}
    text = INTRODUCTION + "".join(section(title, struct) for title, struct in tops.items())
    text += "\n## Fields\n" + "".join(section(title, struct, 3) for struct, title in SHARED.items())
    text += "".join(
        section(f"type: {name}", kind.Settings, 3, kind.__doc__)
        for name in TYPES
        if (kind := field_class(name, Path()))
    )
    text += section("ctc, of a text field", Ctc, 3) + "\n## Tokenizers\n"
    return text + "".join(section(f"kind: {tag_of(each)}", each, 3) for each in get_args(Tokenizer))


if __name__ == "__main__":
    PAGE.write_text(page())
