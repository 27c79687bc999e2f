"""Errors that a user can act on. Each message says where, what, and the way out."""

import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

# Control characters but the newline, bidirectional overrides, and surrogates, which no terminal can encode.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class PrepadError(Exception):
    """Base class. Commands print the message alone, with no traceback."""


class ConfigError(PrepadError, ValueError):
    """A setting or an argument is wrong."""


class InputError(PrepadError):
    """A raw file cannot be used."""


class DatasetError(PrepadError):
    """A built dataset is missing, damaged or out of date."""


def printable(text: str, *, one_line: bool = False) -> str:
    """Spell out the characters that could drive a terminal."""
    escaped = _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return escaped.replace("\n", "\\n") if one_line else escaped


def quoted(value: object, limit: int = 60) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def listed(names: Iterable[object], limit: int = 30) -> str:
    shown = [str(name)[:60] for name in names]
    return (", ".join(shown[:limit]) or "none") + (f" and {len(shown) - limit:,} more" if len(shown) > limit else "")


def suggestion(wrong: object, valid: Iterable[object], kind: str = "Valid names") -> str:
    """Name the nearest valid spelling, and list them all."""
    from difflib import get_close_matches

    names = [str(name) for name in valid]
    nearest = get_close_matches(str(wrong), names, n=1, cutoff=0.5)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"{kind}: {listed(names)}."


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            f"This needs the {module} package, which is not installed.\n"
            f"Install prepad's {extra!r} extra: pip install '.[{extra}]' in a clone."
        ) from None
