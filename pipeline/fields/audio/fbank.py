"""Log-mel energies as Kaldi's `compute-fbank-feats --dither=0` gives them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pipeline.errors import import_extra

_PREEMPHASIS = np.float32(0.97)
_LOWEST_HZ = 20.0
_INT16_SCALE = 32768
_FILTERS_AT_ONCE = 16
_FRAMES_AT_ONCE = 256  # so that the work stays in the CPU's cache


def _mel(hertz: np.ndarray | float) -> np.ndarray:
    return np.asarray(1127 * np.log1p(np.divide(hertz, 700)))


class BandedFilters:
    """Mel filters, [frequencies, bins]. Each few are applied only to the frequencies that they touch."""

    def __init__(self, weights: np.ndarray) -> None:
        filters, self._bands = np.repeat(weights, 2, 0).astype(np.float32), []  # for the real and the imaginary square
        for first in range(0, filters.shape[1], _FILTERS_AT_ONCE):
            columns = slice(first, first + _FILTERS_AT_ONCE)
            touched = np.flatnonzero(filters[:, columns].any(1))
            rows = slice(touched[0], touched[-1] + 1) if len(touched) else slice(0)
            self._bands.append((rows, columns, filters[rows, columns].copy()))

    def apply(self, spectra: np.ndarray, energies: np.ndarray) -> None:
        """Fill `energies`. The complex `spectra` are overwritten."""
        parts = spectra.view(np.float32)
        np.square(parts, out=parts)
        for rows, columns, filters in self._bands:
            np.matmul(parts[:, rows], filters, out=energies[:, columns])


class Fbank:
    def __init__(self, rate: int, mel_bins: int, frame_length_ms: float, frame_shift_ms: float) -> None:
        self._rfft = import_extra("scipy.fft", "audio").rfft
        self._length = int(rate * frame_length_ms / 1000)
        self._shift = int(rate * frame_shift_ms / 1000)
        self._size = 1 << (self._length - 1).bit_length()
        window = (np.hanning(self._length) ** 0.85 * _INT16_SCALE).astype(np.float32)  # Povey's
        self._windows = np.tile(np.pad(window, (0, self._size - self._length)), (_FRAMES_AT_ONCE, 1))
        corners = np.linspace(_mel(_LOWEST_HZ), _mel(rate / 2), mel_bins + 2)
        bins = _mel(np.fft.rfftfreq(self._size, 1 / rate))[:, None]
        triangles = 1 - np.abs(bins - corners[1:-1]) / (corners[1] - corners[0])
        self._bins, self._filters = mel_bins, BandedFilters(np.maximum(triangles, 0))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """[samples] in -1..1 -> [frames, bins]. Only whole frames count."""
        count = max(0, 1 + (len(samples) - self._length) // self._shift)
        energies = np.empty((count, self._bins), np.float32)
        if not count:
            return energies
        # Pre-emphasis is linear, so it is done once, not for each of the overlapping frames. Kaldi treats a frame's
        # first sample apart, but the window is zero there.
        emphasised = samples.copy()
        emphasised[1:] -= _PREEMPHASIS * samples[:-1]
        frames = sliding_window_view(emphasised, self._length)[:: self._shift]
        sums = np.einsum("ij->i", sliding_window_view(samples, self._length)[:: self._shift])
        dc = sums[:, None] * ((1 - _PREEMPHASIS) / self._length)
        padded = np.zeros((_FRAMES_AT_ONCE, self._size), np.float32)
        for start in range(0, count, _FRAMES_AT_ONCE):
            some = slice(start, min(start + _FRAMES_AT_ONCE, count))
            work = padded[: some.stop - start]
            np.subtract(frames[some], dc[some], out=work[:, : self._length])
            work *= self._windows[: len(work)]
            self._filters.apply(self._rfft(work), energies[some])
        return np.log(np.maximum(energies, np.finfo(np.float32).eps, out=energies), out=energies)
