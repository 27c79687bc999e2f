"""Where a split's rows come from. These names are what a source of your own needs."""

from pipeline.sources.base import Part, Piece, Source
from pipeline.sources.inputs import Inputs
from pipeline.sources.rows import Block, Wanted, rows_from_records

__all__ = ["Block", "Inputs", "Part", "Piece", "Source", "Wanted", "rows_from_records"]
