"""`audio`: sounds as log-mel features, as samples, or as a pretrained model's own features."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from pipeline.config.settings import Problem, doc
from pipeline.errors import import_extra, quoted
from pipeline.fields.array import Array, standardised
from pipeline.fields.audio.decoding import Decoder, Segment
from pipeline.fields.audio.fbank import Fbank
from pipeline.fields.audio.pretrained import Extractor, WhisperFeatures, extractor_of
from pipeline.fields.tokenized import TokenizedField
from pipeline.fields.values import BadValue, is_missing
from pipeline.sources.rows import CHANNEL, Rows
from pipeline.storage.layout import Layout

_INT16_SCALE = 32768
_STARTS, _ENDS = ("offset", "start"), ("end", "stop")  # the columns that are used unless others are named


class Audio(Array):
    """`f_features` [B,T,D], `f_mask`, `f_lengths`, from sound files, or from their bytes in a table."""

    class Settings(Array.Settings, frozen=True, kw_only=True):
        features: Annotated[
            Literal["fbank", "waveform", "pretrained"],
            doc("Kaldi's log-mel energies, samples with D = 1, or those of the model in `name`."),
        ] = "fbank"
        name: Annotated[str | None, doc("A hub name or folder of the Whisper or wav2vec2 family.")] = None
        extractor: Annotated[Extractor | None, doc("That model's settings. prepad fills this in.")] = None
        sample_rate: Annotated[int, Meta(ge=1000, le=384_000), doc("Other rates are resampled.")] = 16000
        mel_bins: Annotated[int, Meta(ge=3, le=1024), doc("D of `fbank`.")] = 80
        frame_length_ms: Annotated[float, Meta(ge=2, le=1000), doc("Window of `fbank`.")] = 25.0
        frame_shift_ms: Annotated[float, Meta(ge=1, le=1000), doc("Step of `fbank`.")] = 10.0
        channel: Annotated[Annotated[int, Meta(ge=0)] | None, doc("One channel. Default: the mean of all.")] = None
        offset: Annotated[str | None, doc("The column with a segment's start. By default, `start` does too.")] = (
            "offset"
        )
        end: Annotated[str | None, doc("The column with its end. By default, `stop` does too.")] = "end"
        duration: Annotated[str | None, doc("The column with its length, or that of the whole sound.")] = "duration"
        time_unit: Annotated[Literal["seconds", "samples"], doc("Of `offset` and `end`.")] = "seconds"
        speeds: Annotated[
            list[Annotated[float, Meta(ge=0.5, le=2)]], doc("In the training split, each row comes at each of these.")
        ] = []

    settings: Settings
    learns_its_shape = False
    taken_by_like = ("features", "name", "sample_rate", "mel_bins", "frame_length_ms", "frame_shift_ms", "normalize")

    def _time_columns(self) -> list[tuple[str, ...]]:
        """Those for the start, the end and the duration."""
        given = self.settings.offset, self.settings.end, self.settings.duration
        usual = _STARTS, _ENDS, ("duration",)
        return [
            names if own == names[0] else tuple(filter(None, [own])) for own, names in zip(given, usual, strict=True)
        ]

    @property
    def columns(self) -> list[str]:
        """A column that the config names must exist."""
        named = (self.settings.offset, self.settings.end, self.settings.duration)
        return [*super().columns, *(name for name in named if name not in (None, "offset", "end", "duration"))]

    @property
    def side_columns(self) -> list[str]:
        return [*(name for names in self._time_columns() for name in names), CHANNEL]

    def holdout_values(self, rows: Rows) -> list[list[Any]]:
        """The segments of one recording stay on one side."""
        return super().holdout_values(rows)[:1]

    @property
    def _has_transcript(self) -> bool:
        return any(isinstance(field, TokenizedField) for field in self.context.fields.values())

    @property
    def makes_windows(self) -> bool:
        return super().makes_windows or bool(self.settings.speeds)

    def check(self) -> Iterator[Problem]:
        yield from super().check()
        settings, is_pretrained = self.settings, self.settings.features == "pretrained"
        if is_pretrained != bool(settings.name):
            yield ".name", "features: pretrained and a model's name go together."
        if is_pretrained and (settings.normalize or settings.pad_value or settings.pad_side == "left"):
            yield "", "a pretrained model decides these: leave out normalize, pad_value and pad_side."
        if settings.overflow in ("truncate", "window") and (self._has_transcript or is_pretrained):
            whole = "its transcript would stay whole" if self._has_transcript else "its features are those of the whole"
            yield ".overflow", f"this would cut the sound, but {whole}. Use drop, which leaves long rows out."
        if settings.speeds and settings.overflow == "window":
            yield ".speeds", "this cannot go with overflow: window."

    def resolved(self) -> Any:
        settings = super().resolved()
        if settings.name:
            extractor = settings.extractor or extractor_of(settings.name, f"fields.{self.name}.name")
            most = extractor.most_frames if extractor.family == "whisper" else None
            longest = min(filter(None, [settings.max_length, most]), default=None)
            settings = replace(settings, extractor=extractor, sample_rate=extractor.sampling_rate, max_length=longest)
        is_whole = self._has_transcript or settings.name
        return replace(settings, overflow=settings.overflow or "error") if is_whole else settings

    def longest_for_model(self) -> int | None:
        extractor = self.settings.extractor
        return extractor.most_frames if extractor and extractor.family == "whisper" else None

    def encoding_settings(self) -> Any:
        return replace(super().encoding_settings(), name=None)

    @property
    def stored_scale(self) -> int:
        """Samples are kept as 16-bit integers would have them, and as such integers if that loses nothing."""
        settings = self.settings
        is_plain = settings.features == "waveform" and settings.normalize != "utterance" and settings.dtype == "float32"
        return _INT16_SCALE if is_plain else 1

    def outputs(self) -> Layout:
        layout, own = super().outputs(), self.settings.extractor
        made_as = own.family + " with mask" * (own.return_attention_mask and own.family == "wav2vec2") if own else None
        return replace(layout, arrays=[replace(layout.arrays[0], made_as=made_as or self.settings.features)])

    def file_name(self, value: Any) -> str:
        """Hugging Face datasets hold `{bytes, path}`."""
        if isinstance(value, dict) and "path" in value and not value.get("bytes"):
            return super().file_name(value["path"] or "")
        return "" if self._bytes_in(value) else super().file_name(value)

    @staticmethod
    def _bytes_in(value: Any) -> bytes | None:
        content = value.get("bytes") if isinstance(value, dict) else value
        return content if isinstance(content, bytes) else None

    def content_of(self, value: Any, rows: Rows, row: int) -> Path | bytes | None:
        return self._bytes_in(value) or super().content_of(value, rows, row)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder()

    @cached_property
    def _features(self) -> Callable[[np.ndarray], np.ndarray]:
        settings, own = self.settings, self.settings.extractor
        if settings.features == "fbank":
            return Fbank(settings.sample_rate, settings.mel_bins, settings.frame_length_ms, settings.frame_shift_ms)
        if own and own.family == "whisper":
            return WhisperFeatures(own)
        return lambda samples: standardised(samples[:, None]) if own and own.do_normalize else samples[:, None]

    def load(self, content: Path | bytes, record: Mapping[str, Any]) -> list[np.ndarray]:
        settings = self.settings
        samples, rate = self._decoder.read(content, self._segment(record))
        channel = record[CHANNEL] if settings.channel is None else settings.channel
        if (channel or 0) >= samples.shape[1]:
            raise BadValue(f"has {samples.shape[1]} channels, so there is no channel {channel}.")
        mono = samples.mean(1) if channel is None and samples.shape[1] > 1 else samples[:, channel or 0]
        if not len(mono):
            raise BadValue("holds no sound.\nFetch it again.")

        def at_speed(speed: float) -> np.ndarray:
            if rate * speed == settings.sample_rate:
                return mono
            return np.asarray(import_extra("soxr", "audio").resample(mono, rate * speed, settings.sample_rate))

        return [self._features(at_speed(speed)) for speed in (self.context.is_training and settings.speeds) or [1]]

    def _segment(self, record: Mapping[str, Any]) -> Segment:
        start, end, duration = (_time(record, names) for names in self._time_columns())
        if start is None and end is None:
            return Segment(end=duration or None)
        if end is None and duration:
            if self.settings.time_unit == "samples":
                raise BadValue("has a start in samples, and no end.\nName the field's `end` column.")
            end = (start or 0) + duration
        return Segment(start or 0, end, self.settings.time_unit == "samples", is_whole=False)


def _time(record: Mapping[str, Any], columns: tuple[str, ...]) -> float | None:
    """From the first of these columns that has a value."""
    for column in columns:
        if is_missing(value := record[column]) or value == "":
            continue
        try:
            time = float(value.replace(",", ".") if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            time = -1
        if not 0 <= time < 1e12:
            advice = "Correct the value, or set the field's offset, end or duration to another column or to null."
            raise BadValue(f"has the {column} {quoted(value)}, which is not a time.\n{advice}")
        return time
    return None
