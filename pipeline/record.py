"""A mixin for the structs that a manifest is made of."""

from typing import Any


class Record:
    """Readable as `manifest.splits` or as `manifest["splits"]`, like the JSON that it came from."""

    __slots__ = ()

    def __getitem__(self, key: str) -> Any:
        if key not in getattr(self, "__struct_fields__", ()):
            raise KeyError(key)
        return getattr(self, key)
