"""Speech corpora in the layouts of Kaldi, Lhotse and LibriSpeech.

Each row has `id`, `audio`, `text`, `speaker`, and for a segment `offset` and `end` in seconds.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from pipeline.errors import quoted
from pipeline.sources.formats.streams import RawFile, repaired, whole_records
from pipeline.sources.rows import CHANNEL, Block, Rejection, Rows, Wanted, rows_from_records

Record = dict[str, Any]
Found = tuple[int, Record | str]  # a line, and a record or what is wrong with it
_ROWS_AT_ONCE = 10_000


class _Unusable(Exception):
    pass


def _lines(file: RawFile) -> Iterator[tuple[int, str]]:
    for text in whole_records(file):
        if broken := repaired(text.data)[1]:
            raise file.error(text.first_line + broken[0], file.undecodable())
        lines = enumerate(text.data.decode().split("\n"), text.first_line)
        yield from ((number, line.strip()) for number, line in lines if line.strip())


def _blocks(file: RawFile, records_of: Callable[[str], Iterable[Record]], wanted: Wanted) -> Iterator[Block]:
    def found() -> Iterator[Found]:
        for number, line in _lines(file):
            try:
                yield from [(number, record) for record in records_of(line)]
            except _Unusable as problem:
                yield number, str(problem)
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError, StopIteration) as error:
                yield number, f"this line is not laid out as its format says ({error!r}).\nCorrect or remove it."

    def parse(some: list[Found]) -> Rows:
        good = [(line, record) for line, record in some if isinstance(record, dict)]
        rows = rows_from_records([record for _, record in good], [line for line, _ in good], wanted)
        rows.bad += [Rejection(0, line, why) for line, why in some if isinstance(why, str)]
        return rows

    everything = found()
    while some := list(islice(everything, _ROWS_AT_ONCE)):
        yield Block(200 * len(some), partial(parse, some))


def _keyed(line: str) -> tuple[str, str]:
    key, *rest = line.split(None, 1)
    return key, "".join(rest)


def _table(file: RawFile) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, line in _lines(file):
        key, value = _keyed(line)
        if table.setdefault(key, value) != value:
            raise file.error(number, f"{quoted(key)} is listed twice, with different values.\nRemove one.")
    return table


def kaldi_blocks(files: Sequence[RawFile], wanted: Wanted) -> Iterator[Block]:
    """The first file lists the utterances: `text`, or else `segments`, or else `wav.scp`."""
    tables = {os.path.basename(file.name): _table(file) for file in files}
    utterances = tables.get("segments", tables["wav.scp"])
    if untold := next((key for key in utterances if key not in tables.get("text", utterances)), None):
        raise files[0].error(1, f"there is no transcript of {quoted(untold)}.\nAdd it, or run Kaldi's fix_data_dir.sh.")

    def records_of(line: str) -> Iterator[Record]:
        key, _ = _keyed(line)
        record: Record = {
            "id": key,
            "text": tables.get("text", {}).get(key),
            "speaker": tables.get("utt2spk", {}).get(key),
        }
        recording = key
        if key in tables.get("segments", ()):
            recording, start, end, *channel = tables["segments"][key].split()
            record |= {"offset": float(start), "end": None if float(end) == -1 else float(end)}
            record |= {CHANNEL: int(channel[0])} if channel else {}
        if key not in utterances or recording not in tables["wav.scp"]:
            raise _Unusable(f"there is no sound for {quoted(key)}.\nAdd it, or run Kaldi's fix_data_dir.sh.")
        if (path := tables["wav.scp"][recording]).endswith("|"):
            problem = f"wav.scp has a command for {quoted(recording)}, and prepad runs none."
            raise _Unusable(f"{problem}\nGive the sound file's path alone: prepad decodes and resamples it.")
        yield record | {"audio": path}

    return _blocks(files[0], records_of, wanted)


def librispeech_blocks(files: Sequence[RawFile], wanted: Wanted) -> Iterator[Block]:
    def records_of(line: str) -> Iterator[Record]:
        key, text = _keyed(line)
        yield {"id": key, "audio": f"{key}.flac", "text": text, "speaker": key.partition("-")[0]}

    return _blocks(files[0], records_of, wanted)


def _supervised(supervision: Record, recording: Record, start: float) -> Record:
    channels = supervision.get("channel", 0)
    channels = channels if isinstance(channels, list) else [channels]
    source = next(each for each in recording["sources"] if channels[0] in each["channels"])
    changes = {each["name"] for each in recording.get("transforms") or ()} - {"Resample"}
    if source["type"] != "file" or changes or not set(channels) <= set(source["channels"]):
        what = (
            f"the transform {min(changes)}"
            if changes
            else "several files"
            if source["type"] == "file"
            else f"a {source['type']}"
        )
        raise _Unusable(
            f"its recording is made by {what}, which prepad does not run.\nUse the plain manifests, with `speeds`."
        )
    offset, own = (
        start + supervision["start"],
        {key: supervision.get(key) for key in ("id", "text", "speaker", "language")},
    )
    channel = source["channels"].index(channels[0]) if len(channels) == 1 else None
    place = {"audio": source["source"], "offset": offset, "end": offset + supervision["duration"], CHANNEL: channel}
    return (supervision.get("custom") or {}) | own | place


def lhotse_blocks(files: Sequence[RawFile], wanted: Wanted) -> Iterator[Block]:
    """A row for each supervision, from a file of cuts, or from one of supervisions and one of recordings."""
    recordings = {}
    for file in files[1:]:
        for number, line in _lines(file):
            try:
                recordings[json.loads(line)["id"]] = line
            except (ValueError, LookupError, TypeError, RecursionError):
                raise file.error(number, "this is not a recording.\nCorrect or remove the line.") from None

    def records_of(line: str) -> list[Record]:
        entry = json.loads(line)
        if "recording_id" in entry:
            if entry["recording_id"] not in recordings:
                raise _Unusable(
                    f"there is no recording {quoted(entry['recording_id'])}.\nList its manifest in the split."
                )
            return [_supervised(entry, json.loads(recordings[entry["recording_id"]]), 0)]
        if not entry.get("recording") or not entry.get("supervisions"):
            raise _Unusable("this is not a cut with one recording and a supervision.\nUse the manifests before mixing.")
        return [_supervised(each, entry["recording"], entry["start"]) for each in entry["supervisions"]]

    return _blocks(files[0], records_of, wanted)
