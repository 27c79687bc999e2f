"""`audio`: sound files as log-mel features or samples."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from pipeline.config.settings import doc
from pipeline.errors import import_extra, quoted
from pipeline.fields.array import Array
from pipeline.fields.audio.fbank import Fbank
from pipeline.fields.values import BadValue, is_missing
from pipeline.sources.rows import Rows

# libsndfile reads a cut-off WAV without an error, and only logs it. Sizes from 2^31 - 4096 up mean "unknown".
_SHORT_DATA = re.compile(r"^data *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZE = 2**31 - 4096


def _seconds(rows: Rows, column: str, row: int) -> float | None:
    value = rows.columns[column][row]
    value = value.as_py() if hasattr(value, "as_py") else value
    if is_missing(value) or value == "":
        return None
    try:
        seconds = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        seconds = -1
    if not 0 <= seconds < 1e9:
        raise BadValue(f"has the {column} {quoted(value)}, which is not a number of seconds.\nCorrect the value.")
    return seconds


class Audio(Array):
    """`f_features` [B,T,D], `f_mask`, `f_lengths`, from sound files named relative to the manifest."""

    class Settings(Array.Settings, frozen=True, kw_only=True):
        features: Annotated[Literal["fbank", "waveform"], doc("Kaldi's log-mel energies, or samples with D = 1.")] = (
            "fbank"
        )
        sample_rate: Annotated[int, Meta(ge=1000, le=384_000), doc("Other rates are resampled.")] = 16000
        mel_bins: Annotated[int, Meta(ge=3, le=1024), doc("D of `fbank`.")] = 80
        frame_length_ms: Annotated[float, Meta(ge=2, le=1000), doc("Window of `fbank`.")] = 25.0
        frame_shift_ms: Annotated[float, Meta(ge=1, le=1000), doc("Step of `fbank`.")] = 10.0
        channel: Annotated[Annotated[int, Meta(ge=0)] | None, doc("One channel. Default: the mean of all.")] = None
        offset: Annotated[str, doc("The column with a segment's start, in seconds. Rows may lack it.")] = "offset"
        duration: Annotated[str, doc("The column with its length. Used only in rows that have an offset.")] = "duration"

    settings: Settings
    learns_its_shape = False
    taken_by_like = "features", "sample_rate", "mel_bins", "frame_length_ms", "frame_shift_ms"

    @property
    def side_columns(self) -> list[str]:
        return [self.settings.offset, self.settings.duration]

    @cached_property
    def _fbank(self) -> Fbank:
        settings = self.settings
        return Fbank(settings.sample_rate, settings.mel_bins, settings.frame_length_ms, settings.frame_shift_ms)

    def load(self, path: Path, rows: Rows, row: int) -> np.ndarray:
        settings = self.settings
        offset = _seconds(rows, settings.offset, row)
        samples, rate = self._read(path, offset, None if offset is None else _seconds(rows, settings.duration, row))
        if (settings.channel or 0) >= samples.shape[1]:
            raise BadValue(f"has {samples.shape[1]} channels, so there is no channel {settings.channel}.")
        mixed = settings.channel is None and samples.shape[1] > 1
        mono = samples.mean(1) if mixed else samples[:, settings.channel or 0]
        if rate != settings.sample_rate:
            mono = import_extra("soxr", "audio").resample(mono, rate, settings.sample_rate)
        return self._fbank(mono) if settings.features == "fbank" else mono[:, None]

    @staticmethod
    def _read(path: Path, offset: float | None, duration: float | None) -> tuple[np.ndarray, int]:
        soundfile = import_extra("soundfile", "audio")
        try:
            with soundfile.SoundFile(path) as sound:
                start = round((offset or 0) * sound.samplerate)
                if start and start >= sound.frames:
                    raise BadValue(f"ends at {sound.frames / sound.samplerate:.2f} s, before the offset {offset}.")
                count = min(sound.frames - start, round(duration * sound.samplerate) if duration else sound.frames)
                if start:
                    sound.seek(start)
                samples = sound.read(count, dtype="float32", always_2d=True)
                sizes = _SHORT_DATA.search(sound.extra_info)
                cut_off = sizes and int(sizes[2]) + 8 < int(sizes[1]) < _UNKNOWN_SIZE
                # An MP3's length is only an estimate.
                if cut_off or (len(samples) < count and sound.format != "MP3"):
                    raise BadValue("is cut off.\nFetch it again.")
                return samples, sound.samplerate
        except (RuntimeError, ValueError, TypeError, MemoryError) as error:
            cause = getattr(error, "error_string", str(error)).rstrip(".")
            raise BadValue(
                f"cannot be read as audio ({cause}).\nFetch it again, or convert it to WAV or FLAC."
            ) from None
