"""From YAML to the typed model, with the path of whatever is wrong."""

import re
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import yaml

from pipeline.config.fields import tag_of
from pipeline.config.model import Config
from pipeline.config.rules import resolve_dataset
from pipeline.errors import ConfigError, printable, quoted, suggestion

MAX_CONFIG_BYTES = 16 << 20
MAX_CONFIG_VALUES = 1_000_000  # YAML aliases can unfold a few lines into billions of values.


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves `no`, `on` and `007` as typed: they may name a column or a class."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"the key {key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        if Path(path).stat().st_size > MAX_CONFIG_BYTES:
            raise ConfigError(f"{path}: a config may have {MAX_CONFIG_BYTES >> 20} MB at most. Is this a data file?")
        settings = yaml.load(Path(path).read_bytes(), _Loader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.\nName a config file, or write one with `prepad init`.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested far too deeply to be a config.") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: expected a mapping with the key `datasets`.")
    return settings


def load_config(*paths: str | Path, overrides: dict[str, Any] | None = None) -> Config:
    """Later files, and then `overrides`, are merged into earlier ones."""
    settings: dict[str, Any] = {}
    for layer in [*map(read_yaml, paths), overrides or {}]:
        _refuse_huge(layer)
        settings = _merged(settings, layer)
    try:
        return parse_config(settings)
    except ConfigError as error:
        raise ConfigError(f"{', '.join(map(str, paths))}: {error}") from None


def parse_config(settings: dict[str, Any]) -> Config:
    config: Config = parse(settings, Config, "")
    if set("{}") & set(config.results):
        raise ConfigError("results: Snakemake would take braces in this path for wildcards. Choose another.")
    if config.upload and not (
        config.upload.startswith("s3://") and all(d.lazy == "none" for d in config.datasets.values())
    ):
        raise ConfigError("upload: this takes an s3:// address, and datasets with lazy: none.")
    datasets = {name: resolve_dataset(name, dataset) for name, dataset in config.datasets.items()}
    return msgspec.structs.replace(config, datasets=datasets)


def _refuse_huge(settings: Any) -> None:
    level, seen = [settings], 0
    for _ in range(20):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        seen += sum(map(len, nested))
        if not nested:
            return
        if seen > MAX_CONFIG_VALUES:
            break
        level = [child for children in nested for child in children]
    raise ConfigError(f"A config may hold {MAX_CONFIG_VALUES:,} values, 20 levels deep. Check its YAML aliases.")


def _merged(base: Any, layer: Any) -> Any:
    if isinstance(base, dict) and isinstance(layer, dict):
        return base | {key: _merged(base.get(key), value) for key, value in layer.items()}
    return layer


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
    if members == [bool] and isinstance(value, str):
        value = {"yes": True, "on": True, "no": False, "off": False}.get(value.lower(), value)
    try:
        return msgspec.convert(value, annotation, strict=isinstance(value, bool))
    except msgspec.ValidationError as error:
        valid = choices(annotation)
        advice = suggestion(value, valid, "Valid values") if valid else f"{error}.".replace("`", "")
        raise _error(path, f"{quoted(value)} is not valid here. {advice}") from None


def _parse_struct(value: Any, structs: list[type[msgspec.Struct]], path: str) -> Any:
    struct, selector = structs[0], structs[0].__struct_config__.tag_field
    if not isinstance(value, dict):
        example = f"{{{selector}: {tag_of(struct)}}}" if selector else f"{{{struct.__struct_fields__[0]}: ...}}"
        raise _error(path, f"expected a mapping such as {example}, not {quoted(value)}.")
    given = dict(value)
    if selector:
        tags = {tag_of(candidate): candidate for candidate in structs}
        tag = given.pop(selector, None)
        if str(tag) not in tags:
            problem = "this key is required." if tag is None else f"{quoted(tag)} is not valid here."
            raise _error(f"{path}.{selector}", f"{problem} {suggestion(tag, tags, 'Valid values')}")
        struct = tags[tag]
    fields = {field.name: field for field in msgspec.structs.fields(struct)}
    _check_keys(given, fields.values(), path)
    return struct(**{key: parse(item, fields[key].type, f"{path}.{key}") for key, item in given.items()})


def _check_keys(given: dict[str, Any], fields: Iterable[msgspec.structs.FieldInfo], path: str) -> None:
    required = {field.name: field.required for field in fields}
    for key in given:
        if key not in required:
            raise _error(f"{path}.{key}", f"unknown key. {suggestion(key, required, 'Valid keys')}")
    for key, is_required in required.items():
        if is_required and key not in given:
            raise _error(f"{path}.{key}", "this key is required.")


def _error(path: str, problem: str) -> ConfigError:
    return ConfigError(f"{printable(path.lstrip('.'), one_line=True)}: {problem}")
