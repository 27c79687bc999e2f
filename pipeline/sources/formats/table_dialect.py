"""How a table was saved: its delimiter, where its header is, and what its quotes mean."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass

from pipeline.config import Read
from pipeline.sources.formats.streams import RawFile, repaired, whole_records
from pipeline.sources.rows import Wanted, missing_column

_SAMPLE_BYTES = 100_000  # under the `csv` module's field limit
_SAMPLE_ROWS = 50
_QUOTES_SAMPLED = 2 << 20  # bytes, from the line of the first
OTHER_QUOTE = """\nIf this file quotes its cells with ', set read.quote: "'"."""
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]
    lines: int  # before the first row
    text: bytes  # as written, to know it again where files were joined
    trailing_delimiter: bool
    unnamed: int = 0  # columns after the named ones, which rows may fill or lack


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def column_number(name: str, names: list[str]) -> list[int]:
    """Where a column is: by its exact name or else regardless of case and spaces. More than one is ambiguous."""
    exact = [number for number, candidate in enumerate(names) if candidate == name]
    return exact or [number for number, candidate in enumerate(names) if _folded(candidate) == _folded(name)]


def _sample(text: str, delimiter: str, read: Read) -> list[tuple[list[str], int, int]]:
    """The first rows that are not blank, each with the lines before it and up to its end."""
    reader = csv.reader(
        (line.rstrip("\r\n").replace("\r", " ") + "\n" for line in io.StringIO(text, newline="\n")),
        delimiter=delimiter,
        quotechar=read.quote,
        quoting=csv.QUOTE_NONE if read.quoting == "none" else csv.QUOTE_MINIMAL,
    )
    rows, start = [], 0
    for cells in reader:
        if _filled(cells):
            rows.append((cells, start, reader.line_num))
        start = reader.line_num
        if len(rows) == _SAMPLE_ROWS:
            break
    return rows


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _usual_width(rows: list[tuple[list[str], int, int]]) -> tuple[int, float]:
    widths = Counter(len(cells) for cells, _, _ in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    return width, widths[width] / len(rows)


def _named_header(rows: list[tuple[list[str], int, int]], names: tuple[str, ...]) -> int | None:
    """The first row with all these names, provided that the rows above it look like titles rather than data."""
    for number, (cells, start, _) in enumerate(rows):
        if all(column_number(name, cells) for name in names):
            narrower = all(_filled(above) < _filled(cells) for above, _, _ in rows[:number])
            return number if narrower or start > rows[number - 1][2] else None
    return None


def find_header(file: RawFile, head: bytes, default_delimiter: str, read: Read, wanted: Wanted) -> Header | None:
    """None for a file with no rows."""
    text = head[:_SAMPLE_BYTES].decode(errors="replace")
    declared = _SEP_LINE.match(text)
    skipped = 1 if declared else 0
    fixed = read.delimiter or (declared and declared[1].isascii() and declared[1])
    delimiters = [fixed] if fixed else list(dict.fromkeys(default_delimiter + ",;\t|"))
    text = text[declared.end() :] if declared else text
    samples = {delimiter: _sample(text, delimiter, read) for delimiter in delimiters}
    if not all(samples.values()):
        return None

    def regularity(delimiter: str) -> float:
        width, share = _usual_width(samples[delimiter])
        fits = width - len(read.columns) in (0, 1) if read.columns else width > 1
        return share if fits else 0.5 * (delimiter == delimiters[0])

    if read.columns:
        exact = [each for each in delimiters if _usual_width(samples[each])[0] == len(read.columns)]
        delimiter = delimiters[0] if len(read.columns) == 1 else max(exact or delimiters, key=regularity)
        trailing = all(len(cells) > len(read.columns) for cells, _, _ in samples[delimiter][:3])
        return Header(delimiter, read.columns, skipped, b"", trailing)

    matches = ((each, _named_header(samples[each], wanted.required)) for each in delimiters if wanted.required)
    delimiter, number = next(((each, at) for each, at in matches if at is not None), ("", None))
    if number is None:
        # A header of one name is more likely one column than a title above rows with commas in them.
        delimiter = max(delimiters, key=regularity)
        fullest = max(_filled(cells) for cells, _, _ in samples[delimiter])
        filled = (at for at, (cells, _, _) in enumerate(samples[delimiter]) if _filled(cells) >= min(2, fullest))
        number = next(filled)
    rows = samples[delimiter]
    cells, start, stop = rows[number]
    lines = head.split(b"\n", skipped + stop)
    written = b"\n".join(lines[skipped + start : skipped + stop]).rstrip(b"\r")
    if repaired(written)[1]:
        raise file.error(skipped + start + 1, file.undecodable())
    names = [cell.strip() for cell in cells]
    width = max(at for at, name in enumerate(names) if name) + 1
    below = [row for row, _, _ in rows[number + 1 :]]
    trailing = bool(below) and all(len(row) > len(names) for row in below[:3])
    written = written.rstrip(delimiter.encode()) if len(names) > width else written
    return Header(delimiter, names[:width], skipped + stop, written, trailing, len(names) - width)


def column_positions(file: RawFile, header: Header, wanted: Wanted) -> dict[str, int]:
    """The position of each column to read."""
    columns = {name: at for at, name in enumerate(header.names)} if wanted.everything else {}
    for name in wanted.names:
        found = column_number(name, header.names)
        if len(found) > 1:
            raise file.error(header.lines, f"the header has {len(found)} columns named {name!r}.\nRename all but one.")
        if found:
            if header.names[found[0]] not in wanted.names:  # Under two names, a hook could edit the wrong one.
                columns.pop(header.names[found[0]], None)
            columns[name] = found[0]
        elif name in wanted.required and not wanted.everything:
            advice = "" if not header.text else "\nIf the file has no header, name its columns in read.columns."
            advice = OTHER_QUOTE if header.text.startswith(b"'") else advice
            raise file.error(max(header.lines, 1), missing_column(name, header.names) + advice)
    return columns


def _from_the_first_quote(file: RawFile) -> tuple[bytes, int]:
    """Whole lines, and the number of the first."""
    data, line = b"", 0
    for text in whole_records(file):
        if data:
            data += text.data
        elif (at := text.data.find(b'"')) >= 0:
            data, line = text.data[text.data.rfind(b"\n", 0, at) + 1 :], text.first_line + text.data.count(b"\n", 0, at)
        if len(data) > _QUOTES_SAMPLED:
            return data[: data.index(b"\n", _QUOTES_SAMPLED) + 1], line
    return data, line


def tsv_uses_quoting(file: RawFile, width: int, delimiter: str = "\t") -> bool:
    """Spreadsheets and pandas quote TSV cells as in CSV, while corpora take quotes as text. See who wrote this."""
    data, first_line = _from_the_first_quote(file)
    data = data.replace(delimiter.encode(), b"\t")
    if not re.search(rb'(?:^|\t)"', data, re.MULTILINE):
        return False
    cells = list(
        re.finditer(
            rb'(?<![^\t\n])(?:("[^"]*+(?:""[^"]*+)*+")(?![^\t\r\n])|"[^"]*+(?:""[^"]*+)*+\Z|[^\t\n"]*+"[^\t\n]*+)', data
        )
    )
    quoted = [cell for cell in cells if cell[1]]
    stray = len(cells) - len(quoted)
    # A writer quotes a cell that holds a quote, a tab or a newline; some quote every cell.
    doubled = sum(b'"' in cell[1][1:-1] for cell in quoted)
    if doubled and re.match(rb'"[^"]*+(?:""[^"]*+)*+\Z', data[cells[-1].start() :]):
        stray -= 1  # The cell goes on beyond the sample.
    lines = data[: data.rfind(b"\n")].split(b"\n")
    regular_as_text = all(line.count(b"\t") in (width - 1, width) for line in lines if line.strip())
    if stray > 10 * doubled and (regular_as_text or stray > len(quoted)):
        return False
    on_every_line = len(quoted) >= len(lines) > 1 and first_line <= 2
    if doubled > 10 * stray or (not stray and (on_every_line or not regular_as_text)):
        return True
    line = first_line + data.count(b"\n", 0, (quoted or cells)[0].start())
    raise file.error(
        line,
        "the quotes here could wrap the cell, as in CSV, or be part of its text.\n"
        "Set read.quoting to csv for the first, or to none for the second.",
    )
