"""From YAML files to a checked config."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec
import yaml

from pipeline.config.model import Config
from pipeline.config.parsing import parse
from pipeline.config.rules import checked_dataset
from pipeline.errors import ConfigError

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


def read_settings(*paths: str | Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Later files, and then `overrides`, are merged into earlier ones."""
    settings: dict[str, Any] = {}
    for layer in [*map(read_yaml, paths), overrides or {}]:
        _refuse_huge(layer)
        settings = _merged(settings, layer)
    return settings


def parse_config(settings: dict[str, Any]) -> Config:
    config: Config = parse(settings, Config, "")
    if set("{}") & set(config.results):
        raise ConfigError("results: Snakemake would take braces in this path for wildcards. Choose another.")
    if config.upload and not (
        config.upload.startswith("s3://") and all(d.lazy == "none" for d in config.datasets.values())
    ):
        raise ConfigError("upload: this takes an s3:// address, and datasets with lazy: none.")
    datasets = {name: checked_dataset(name, dataset) for name, dataset in config.datasets.items()}
    return msgspec.structs.replace(config, datasets=datasets, results=os.path.expanduser(config.results))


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
