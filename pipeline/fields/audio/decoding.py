"""A sound file's samples, whole or not at all. libsndfile reads most formats, and FFmpeg MP3 and the rest."""

import io
import os
import re
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import IO, Any, NamedTuple

import numpy as np

from pipeline.errors import PrepadError, import_extra
from pipeline.fields.values import BadValue

# libsndfile reads a cut-off file without an error, and only logs it. Sizes from 2^31 - 4096 up mean "unknown".
_SHORT_DATA = re.compile(r"^ *(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_SIZES = range(2**31 - 4096, 2**32)
_NIST_COUNT = re.compile(rb"sample_count -i (\d+)")
_MP3_FRAME_COUNT = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](.{4})", re.DOTALL)
_FOR_LIBSNDFILE = (b"RIF", b"RF64", b"riff", b"fLaC", b"OggS", b"FORM", b"NIST", b".snd", b"caff")
_CUT_OFF = "is cut off.\nFetch it again."
_SLACK = 0.5  # seconds by which a stated time may miss the sound's end, as in Kaldi


class Segment(NamedTuple):
    """In seconds, or in samples."""

    start: float = 0.0
    end: float | None = None
    in_samples: bool = False
    is_whole: bool = True  # Then `end` only says how long the sound should be.

    def range_in(self, frames: int, rate: int) -> range:
        scale, length = 1 if self.in_samples else rate, frames / rate
        start, end = round(self.start * scale), frames if self.end is None else round(self.end * scale)
        if self.is_whole and abs(end - frames) > max(_SLACK * rate, 0.01 * frames):
            problem = f"lasts {length:.2f} s, but its row says {end / rate:.2f} s."
            raise BadValue(f"{problem}\nFetch it again or, if the column is wrong, set duration: null on the field.")
        if not self.is_whole and (start >= min(end, frames) or end > frames + _SLACK * rate):
            problem = f"lasts {length:.2f} s, so it has no segment from {start / rate:.2f} to {end / rate:.2f} s."
            raise BadValue(f"{problem}\nCorrect the row or, if it counts samples, set time_unit: samples.")
        return range(frames) if self.is_whole else range(start, min(end, frames))


def _opened(sound: Path | bytes) -> IO[bytes]:
    return io.BytesIO(sound) if isinstance(sound, bytes) else open(sound, "rb")


def _after_tag(file: IO[bytes], count: int) -> bytes:
    """The first bytes after any ID3 tag."""
    head = file.read(10)
    size = sum(byte << 7 * (3 - n) for n, byte in enumerate(head[6:])) + 10 if head.startswith(b"ID3") else 0
    file.seek(size)
    return file.read(count)


def _is_cut_off(file: IO[bytes], head: bytes, sound: Any) -> bool:
    if head.startswith(b"OggS"):  # The last page is marked, and must be whole.
        file.seek(max(file.seek(0, os.SEEK_END) - 70_000, 0))
        page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
        return len(page) < 27 or not page[5] & 4 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if count := head.startswith(b"NIST") and _NIST_COUNT.search(head):
        return bool(int(count[1]) > sound.frames)
    sizes = ((int(stated), int(real)) for stated, real in _SHORT_DATA.findall(sound.extra_info))
    return any(real + 8 < stated and stated not in _UNKNOWN_SIZES for stated, real in sizes)


def _by_libsndfile(source: Path | bytes, file: IO[bytes], head: bytes, segment: Segment) -> tuple[np.ndarray, int]:
    with import_extra("soundfile", "audio").SoundFile(
        _opened(source) if isinstance(source, bytes) else source
    ) as sound:
        if _is_cut_off(file, head, sound):
            raise BadValue(_CUT_OFF)
        if (wanted := segment.range_in(sound.frames, sound.samplerate)).start:
            sound.seek(wanted.start)
        if len(samples := sound.read(len(wanted), dtype="float32", always_2d=True)) < len(wanted):
            raise BadValue(_CUT_OFF)
        return samples, sound.samplerate


def _frames_by_ffmpeg(file: IO[bytes]) -> Iterator[tuple[np.ndarray, int]]:
    """It is given an open file and no protocols, so that a playlist cannot make it fetch anything."""
    av = import_extra("av", "audio")
    file.seek(0)
    stated, packets, resampler, size = (
        _MP3_FRAME_COUNT.search(_after_tag(file, 200)),
        0,
        None,
        file.seek(0, os.SEEK_END),
    )
    file.seek(0)
    allowed = {"protocol_whitelist": "none", "format_whitelist": "mp3,mov,matroska,aac,ogg,wav,amr,asf,wv,ape"}
    with av.open(file, "r", container_options=allowed) as container:
        for packet in container.demux(container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.InvalidDataError:
                is_tag = (
                    any(tag in bytes(packet) for tag in (b"ID3", b"TAG")) or (packet.pos or 0) + packet.size >= size
                )
                if not is_tag:  # Joined files have tags between them.
                    raise
                continue
            packets += packet.size > 0
            for frame in frames:
                # Nothing changes but the layout in memory, unless a later part has another rate.
                resampler = resampler or av.AudioResampler("flt", frame.layout, frame.rate)
                for own in resampler.resample(frame):
                    yield own.to_ndarray().reshape(own.samples, -1), own.rate
    if resampler is None or (stated and packets < int.from_bytes(stated[1]) - 1):
        raise BadValue(_CUT_OFF)


class Decoder:
    """Where seeking is not exact, a recording with segments is decoded once, into a temporary file."""

    def __init__(self) -> None:
        self._lock, self._decoded = Lock(), lru_cache(8)(self._decode)

    @staticmethod
    def _decode(path: Path, _version: int) -> tuple[IO[bytes], int, int]:
        copy, rate, channels = tempfile.TemporaryFile(), 0, 0  # noqa: SIM115 (It closes when the cache drops it.)
        with open(path, "rb") as file:
            for samples, own_rate in _frames_by_ffmpeg(file):
                copy.write(samples.data)
                rate, channels = own_rate, samples.shape[1]
        copy.flush()
        return copy, rate, channels

    def read(self, source: Path | bytes, segment: Segment) -> tuple[np.ndarray, int]:
        """float32 [samples, channels], and the rate."""
        try:
            with _opened(source) as file:
                if (head := _after_tag(file, 1024)).startswith(_FOR_LIBSNDFILE):
                    return _by_libsndfile(source, file, head, segment)
                if isinstance(source, bytes) or segment.is_whole:
                    blocks, rates = zip(*_frames_by_ffmpeg(file), strict=True)
                    wanted = segment.range_in(len(samples := np.concatenate(blocks)), rates[0])
                    return samples[wanted.start : wanted.stop], rates[0]
            with self._lock:
                copy, rate, channels = self._decoded(source, source.stat().st_ctime_ns)
            wanted = segment.range_in(os.fstat(copy.fileno()).st_size // (4 * channels), rate)
            data = os.pread(copy.fileno(), len(wanted) * 4 * channels, wanted.start * 4 * channels)
            return np.frombuffer(data, np.float32).reshape(-1, channels), rate
        except (BadValue, PrepadError):
            raise
        except Exception as error:  # FFmpeg's errors are of many classes.
            cause = str(getattr(error, "error_string", None) or getattr(error, "strerror", None) or error).rstrip(".")
            raise BadValue(
                f"cannot be read as audio ({cause}).\nFetch it again, or convert it to WAV or FLAC."
            ) from None
