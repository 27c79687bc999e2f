"""Recognise speech corpora: their layouts, and where their sounds lie."""

import os
import re
from typing import Any

from pipeline.init.column_kinds import given
from pipeline.init.sampling import Columns

_FOLDERS = "clips", "wavs", "wav", "audio", "../clips", "../audio", "../wav", "..", "../.."
_SUFFIXES = "", ".wav", ".flac", ".mp3"


def sounds_in(columns: Columns, manifest: str) -> dict[str, Any] | None:
    """The settings of an audio field, if a column holds sounds or names files that are found near the manifest."""
    home = os.path.dirname(manifest)
    stem = os.path.join(home, re.sub(r"\..*", "", os.path.basename(manifest)))
    roots = [None, *(os.path.normpath(os.path.join(home, folder)) for folder in _FOLDERS), ".", stem]
    roots.append(os.path.join(home, "audio", os.path.basename(stem)))
    for name, values in columns.items():
        first = next(iter(given(values)), None)
        if isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first):
            return {"column": name} | _times(columns)
    for suffix in _SUFFIXES:
        for name, values in columns.items():
            if not isinstance(first := next(iter(given(values)), None), str) or len(first) > 1000 or "\0" in first:
                continue
            is_sound = re.search(r"(?i)\.(wav|flac|ogg|opus|mp3|m4a|aiff?|sph)$", first + suffix)
            for root in roots if is_sound else ():
                if os.path.isfile(os.path.join(home if root is None else root, first + suffix)):
                    found = {"column": name, "root": root, "suffix": suffix}
                    return {key: value for key, value in found.items() if value} | _times(columns)
    return None


def _times(columns: Columns) -> dict[str, Any]:
    names = {"offset": ("start_time", "begin_time", "begin"), "end": ("end_time", "stop_time")}
    settings: dict[str, Any] = {key: name for key, own in names.items() for name in own if name in columns}
    ends = [str(end) for name in (settings.get("end"), "end", "stop") for end in given(columns.get(str(name), []))]
    starts = [
        str(start)
        for name in (settings.get("offset"), "offset", "start")
        for start in given(columns.get(str(name), []))
    ]
    are_whole = ends and starts and all(map(str.isdecimal, ends + starts))
    # No utterance lasts a thousand seconds.
    return settings | ({"time_unit": "samples"} if are_whole and int(ends[0]) - int(starts[0]) > 1000 else {})
