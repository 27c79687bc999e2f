"""From plain values to the typed model, with the path of whatever is wrong."""

from collections.abc import Iterable
from enum import Enum
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from pipeline.config.settings import tag_of
from pipeline.errors import ConfigError, printable, quoted, suggestion


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their metadata."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in alternatives(argument)]
    return [annotation]


def choices(annotation: Any) -> list[str]:
    for member in alternatives(annotation):
        if get_origin(member) is Literal:
            return list(get_args(member))
        if isinstance(member, type) and issubclass(member, Enum):
            return [choice.value for choice in member]
    return []


def parse(value: Any, annotation: Any, path: str) -> Any:
    """`msgspec.convert`, a level at a time, as its own errors hide dict keys and suggest nothing."""
    members = alternatives(annotation)
    structs = [member for member in members if isinstance(member, type) and issubclass(member, msgspec.Struct)]
    if structs and not (value is None and type(None) in members):
        return _parse_struct(value, structs, path)
    if len(members) == 1 and get_origin(members[0]) is dict and isinstance(value, dict) and value:
        return {str(key): parse(item, get_args(members[0])[1], f"{path}.{key}") for key, item in value.items()}
    if members == [Any]:
        return value
    if bool in members and str not in members and isinstance(value, str):
        value = {"yes": True, "on": True, "no": False, "off": False}.get(value.lower(), value)
    try:
        return msgspec.convert(value, annotation, strict=isinstance(value, bool))
    except msgspec.ValidationError as error:
        valid = choices(annotation)
        advice = suggestion(value, valid, "Valid values") if valid else f"{error}.".replace("`", "")
        raise error_at(path, f"{quoted(value)} is not valid here. {advice}") from None


def _parse_struct(value: Any, structs: list[type[msgspec.Struct]], path: str) -> Any:
    struct, selector = structs[0], structs[0].__struct_config__.tag_field
    if not isinstance(value, dict):
        example = (
            "{kind: word} or {kind: pretrained, name: ...}" if selector else f"{{{struct.__struct_fields__[0]}: ...}}"
        )
        raise error_at(path, f"expected a mapping such as {example}, not {quoted(value)}.")
    given = dict(value)
    if selector:
        tags = {tag_of(candidate): candidate for candidate in structs}
        tag = given.pop(selector, None)
        if str(tag) not in tags:
            problem = "this key is required." if tag is None else f"{quoted(tag)} is not valid here."
            raise error_at(f"{path}.{selector}", f"{problem} {suggestion(tag, tags, 'Valid values')}")
        struct = tags[tag]
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    _check_keys(given, fields.values(), path)
    return struct(**{key: parse(item, fields[key].type, f"{path}.{key}") for key, item in given.items()})


def _check_keys(given: dict[str, Any], fields: Iterable[msgspec.structs.FieldInfo], path: str) -> None:
    required = {field.name: field.required for field in fields}
    for key in given:
        if key not in required:
            raise error_at(f"{path}.{key}", f"unknown key. {suggestion(key, required, 'Valid keys')}")
    for key, is_required in required.items():
        if is_required and key not in given:
            raise error_at(f"{path}.{key}", "this key is required.")


def error_at(path: str, problem: str) -> ConfigError:
    return ConfigError(f"{printable(path.lstrip('.'), one_line=True)}: {problem}")
