"""What every group of settings is made from. The descriptions are the config reference."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Problem = tuple[str, str]  # the path of a key, such as `.max_length`, and what is wrong with it


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


def doc(text: str) -> Meta:
    return Meta(description=text)


def tag_of(settings: Struct | type[Struct]) -> str:
    """The `kind` that selects these settings."""
    return str(settings.__struct_config__.tag)
