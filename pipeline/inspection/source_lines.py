"""The raw line behind an example."""

from pipeline.loading.folders import LocalFolder
from pipeline.sources.files import piece_for
from pipeline.sources.formats.streams import MAX_RECORD_BYTES, RawFile, whole_records
from pipeline.sources.inputs import Digests
from pipeline.sources.reading import own_source
from pipeline.stages.task import read_graph
from pipeline.storage.manifest import Manifest


def source_line(folder: LocalFolder, manifest: Manifest, path: str, line: int) -> str | None:
    """None unless the file is at hand, and is as it was when the dataset was built."""
    recipe = read_graph(folder.path(manifest.recipe))
    root, read = recipe.project_root(folder.home), recipe.dataset.read
    if any(own_source(recipe.dataset, split) for split in recipe.dataset.splits):
        return None
    source = piece_for(path, read)
    digests = Digests(root, root / recipe.results)
    expected = digests.upgraded({path: recipe.digests[path]})[path]
    if source.format in ("parquet", "arrow") or read.by_column or digests.of(path) != expected:
        return None
    if source.format == "json" and digests.size(path) > MAX_RECORD_BYTES // 16:  # It may be a single line.
        return None
    is_aligned = any(piece.columns for parts in recipe.parts.values() for part in parts for piece in part.pieces)
    file = RawFile(path, str(root / path), source.compressions[0], read.encoding, ends_lines_at_cr=not is_aligned)
    for text in whole_records(file):
        if line < text.first_line + text.newlines:
            return text.data.split(b"\n")[line - text.first_line].rstrip(b"\r").decode(errors="replace")
    return None
