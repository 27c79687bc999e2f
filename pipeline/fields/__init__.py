"""One module for each field type: columns in, ragged arrays out. These names are what a type of your own needs."""

from pipeline.fields.base import Encoded, Example, Field, Learned, Shown
from pipeline.fields.sequence import SequenceField
from pipeline.fields.values import BadValue, each_value
from pipeline.ragged import Ragged
from pipeline.storage.layout import ArraySpec, Layout

__all__ = [
    "ArraySpec",
    "BadValue",
    "Encoded",
    "Example",
    "Field",
    "Layout",
    "Learned",
    "Ragged",
    "SequenceField",
    "Shown",
    "each_value",
]
