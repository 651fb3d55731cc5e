"""From a waveform to a model's input, as its preprocessor_config.json describes it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipeline.data.side_files import as_size, interpreting, require_side_file, settings
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import PREPROCESSOR, DataSet
from pipeline.onnx_io.weights import Array

# Slaney's mel scale is linear up to 1 kHz, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27
_WHISPER_TOP_HZ = 8000.0


@dataclass(frozen=True)
class Extractor(ABC):
    rate: int

    @staticmethod
    def of(data: DataSet) -> "Extractor":
        path, table = require_side_file(data, PREPROCESSOR), settings(data, PREPROCESSOR)
        kind = table.get("feature_extractor_type")
        with interpreting(path, "the settings of a feature extractor"):
            rate = as_size(table["sampling_rate"])
            if kind == "WhisperFeatureExtractor":
                sizes = (as_size(table[key]) for key in ("feature_size", "n_fft", "hop_length", "chunk_length"))
                return LogMel(rate, *sizes)
            if kind == "Wav2Vec2FeatureExtractor" or (kind is None and table.get("feature_size", 1) == 1):
                return Waveform(rate, bool(table.get("do_normalize", kind is not None)))
        raise BuildError(
            f"{path} asks for a {kind}, and zoomake has only Whisper's and Wav2Vec2's features",
            where=data.where,
            fix="compute the features yourself, and use an .npz of samples",
        )

    @abstractmethod
    def features(self, wave: Array, length: int | None) -> Array:
        """Without a batch axis. `length` is that of the input's last axis, if it is fixed."""

    @abstractmethod
    def most_seconds(self, length: int | None) -> float | None: ...


@dataclass(frozen=True)
class Waveform(Extractor):
    normalizes: bool

    def features(self, wave: Array, length: int | None) -> Array:
        wave = wave[:length]
        if self.normalizes:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        return np.pad(wave, (0, (length or len(wave)) - len(wave)))

    def most_seconds(self, length: int | None) -> float | None:
        return length and length / self.rate


@dataclass(frozen=True)
class LogMel(Extractor):
    """Whisper's spectrogram."""

    bands: int
    window: int
    hop: int
    seconds: int

    def features(self, wave: Array, length: int | None) -> Array:
        count = round(self.most_seconds(length) * self.rate)
        padded = np.pad(np.pad(wave[:count], (0, max(count - len(wave), 0))), self.window // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.window + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        scaled: Array = (np.maximum(levels, levels.max() - 8) + 4) / 4
        return scaled

    def most_seconds(self, length: int | None) -> float:
        return length * self.hop / self.rate if length else self.seconds

    @cached_property
    def _filters(self) -> Array:
        """Triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(0, _KNEE_MEL + np.log(_WHISPER_TOP_HZ / _KNEE_HZ) / _LOG_STEP, self.bands + 2)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp(_LOG_STEP * (mels - _KNEE_MEL)))
        bins = np.fft.rfftfreq(self.window, 1 / self.rate)
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        return np.array([np.interp(bins, each, [0, 2 / (each[2] - each[0]), 0]) for each in corners])
