"""The features of a pretrained model's own extractor: Whisper's log-mel spectrogram, and wav2vec2's waveform."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.config.parsing import parse
from pipeline.config.settings import Positive, Settings, doc
from pipeline.errors import ConfigError, import_extra
from pipeline.fields.audio.fbank import BandedFilters
from pipeline.storage.layout import SILENT_FRAMES

_FAMILIES = {"WhisperFeatureExtractor": "whisper", "Wav2Vec2FeatureExtractor": "wav2vec2"}
_FILES = "preprocessor_config.json", "processor_config.json"
_FRAMES_AT_ONCE = 256  # so that the work stays in the CPU's cache


class Extractor(Settings, frozen=True, kw_only=True):
    """What prepad has read from a model's preprocessor settings."""

    family: Annotated[Literal["whisper", "wav2vec2"], doc("Which kind of extractor it is.")]
    sampling_rate: Annotated[Positive, doc("In Hz.")] = 16000
    feature_size: Annotated[Positive, doc("Whisper's mel bins.")] = 80
    n_fft: Annotated[Positive, doc("Whisper's window, in samples.")] = 400
    hop_length: Annotated[Positive, doc("Whisper's step, in samples.")] = 160
    chunk_length: Annotated[Positive, doc("The seconds that Whisper takes.")] = 30
    do_normalize: Annotated[bool, doc("Whether wav2vec2 scales each utterance.")] = True
    return_attention_mask: Annotated[bool, doc("Whether wav2vec2 is given a mask.")] = False

    @property
    def most_frames(self) -> int:
        return self.chunk_length * self.sampling_rate // self.hop_length


def _settings_file(name: str) -> Path:
    """A hub model's is fetched once. Later builds take it from the hub client's cache."""
    if os.path.isdir(folder := Path(os.path.expanduser(name))):
        return next((folder / file for file in _FILES if (folder / file).exists()), folder / _FILES[0])
    from huggingface_hub import hf_hub_download

    for options in ({"local_files_only": True}, dict[str, Any]()):
        for file in _FILES:
            try:
                return Path(hf_hub_download(name, file, **options))
            except Exception:  # The client raises those of its HTTP library too.
                continue
    return folder / _FILES[0]


def extractor_of(name: str, path: str) -> Extractor:
    """`path` is that of the setting, for messages."""
    try:
        saved = json.loads(_settings_file(name).read_bytes())
        saved = saved.get("feature_extractor", saved)
        kind = saved.get(
            "feature_extractor_type", "Wav2Vec2FeatureExtractor" if saved.get("feature_size") == 1 else None
        )
    except (OSError, ValueError, AttributeError):
        problem = f"{name} is no folder or hub model with a readable {_FILES[0]}."
        raise ConfigError(f"{path}: {problem}\nCheck the name, the network and your login.") from None
    if kind not in _FAMILIES or saved.get("dither"):
        problem = f"{name} has a {kind}, and prepad has only the features of the Whisper and wav2vec2 families."
        raise ConfigError(f"{path}: {problem}\nSave the model's own features as .npy files, and use type: array.")
    known = {key: value for key, value in saved.items() if key in Extractor.__struct_fields__}
    extractor: Extractor = parse(known | {"family": _FAMILIES[kind]}, Extractor, path)
    return extractor


def _slaney_hertz(mels: np.ndarray) -> np.ndarray:
    """Linear up to 1 kHz, which is 15 mels, and logarithmic from there."""
    return np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))


class WhisperFeatures:
    """Whisper's frames, without most of the silence that it pads a sound with."""

    def __init__(self, settings: Extractor) -> None:
        self._rfft, self._settings = import_extra("scipy.fft", "audio").rfft, settings
        self._window = np.hanning(settings.n_fft + 1)[:-1].astype(np.float32)
        corners = _slaney_hertz(
            np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), settings.feature_size + 2)
        )  # to 8 kHz
        hertz, (low, peak, high) = (
            np.fft.rfftfreq(settings.n_fft, 1 / settings.sampling_rate)[:, None],
            sliding_window_view(corners, 3).T,
        )
        triangles = np.maximum(np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)), 0)
        self._filters = BandedFilters(triangles * 2 / (high - low))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        size, step, most = self._settings.n_fft, self._settings.hop_length, self._settings.most_frames
        count = -(-len(samples) // step)
        count = count if count > most else min(count + SILENT_FRAMES, most)
        padded = np.pad(samples, (0, count * step - len(samples)))
        frames = sliding_window_view(np.pad(padded, size // 2, "reflect"), size)[::step]
        energies = np.empty((count, self._settings.feature_size), np.float32)
        for start in range(0, count, _FRAMES_AT_ONCE):
            some = slice(start, min(start + _FRAMES_AT_ONCE, count))
            self._filters.apply(self._rfft(frames[some] * self._window), energies[some])
        np.log10(np.maximum(energies, 1e-10, out=energies), out=energies)
        return np.asarray((np.maximum(energies, energies.max() - 8, out=energies) + 4) / 4)
