"""A folder of clips as samples, with their transcripts."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from pipeline.data.audio_features import Extractor
from pipeline.data.decoder import typed_feed
from pipeline.data.folder import TRANSCRIPT_SUFFIXES, SampleFile, evenly_spread, files_in, sample_files
from pipeline.data.labels import Labels, doubtful, folder_labels
from pipeline.data.stream import Batch, Inputs, SampleStream
from pipeline.data.tables import lines_of, read_rows
from pipeline.errors import BuildError, missing_extra
from pipeline.manifest.data_kinds import AudioFolder
from pipeline.onnx_io.weights import Array
from pipeline.store.file_types import describe_placeholder
from pipeline.util.text import some_quoted

_MASK = "attention_mask"
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "audio")
_TEXT_COLUMNS = ("transcription", "transcript", "text", "sentence")
_LONGEST_SECONDS = 3600


class AudioStream(SampleStream):
    """Its labels are the classes of its sub-folders."""

    def __init__(self, data: AudioFolder, inputs: Inputs) -> None:
        if not (find_spec("soundfile") and find_spec("soxr")):
            raise missing_extra("a data set of audio", "audio")
        self._data, self._inputs, self._fixed = data, inputs.declared, inputs.fixed
        self._input, self._extractor = inputs.the_one_fed(data, besides=_MASK), Extractor.of(data)
        shape = inputs.shapes[self._input] or [None, None]
        self._batch, self._length = (size if isinstance(size, int) else None for size in (shape[0], shape[-1]))
        files = sample_files(data)
        self._chosen, labels = evenly_spread(len(files), data.limit), folder_labels(data, files)
        self._files = [files[index] for index in self._chosen]
        values = None if labels.values is None else labels.values[self._chosen]
        super().__init__(str(data), len(self._files), values, self._batch or 1)
        self.labels_problem, self.class_folders = labels.problem, labels.folders

    def transcripts(self) -> list[str] | None:
        """One for each sample, or None if no clip has any."""
        found = _transcripts(self._data, sample_files(self._data)) if self._data.labels else Labels()
        if found.problem:
            raise found.problem
        if found.values is None:
            return None
        for file in self._files:
            if (most := self._extractor.most_seconds(self._length)) and (seconds := _seconds(file.path)) > most:
                raise BuildError(
                    f"{file.path} lasts {seconds:.1f} s, and the model hears only the first {most:g} s",
                    where=self._data.where,
                    fix="split the clip and its transcript",
                )
        return [str(text) for text in found.values[self._chosen]]

    def read(self) -> Iterator[Batch]:
        extractor = self._extractor
        for group in self._groups():
            clips = [extractor.features(_load(self._files[at].path, extractor.rate), self._length) for at in group]
            longest, rows = max(clip.shape[-1] for clip in clips), self._batch or 1
            padded = [np.pad(clip, [(0, 0)] * (clip.ndim - 1) + [(0, longest - clip.shape[-1])]) for clip in clips]
            values = np.stack([padded[row % len(clips)] for row in range(rows)])
            feed = typed_feed({_MASK: np.ones((rows, longest)), **self._fixed, self._input: values}, self._inputs)
            yield Batch(feed, [self._files[at].name for at in group], self._labels_of(group), rows, group)


def _seconds(path: str) -> float:
    import soundfile

    try:
        return float(soundfile.info(path).duration)
    except soundfile.SoundFileError as error:
        raise _unreadable(path, getattr(error, "error_string", str(error))) from None


def _load(path: str, rate: int) -> Array:
    """In one channel, at this rate."""
    import soundfile
    import soxr

    if _seconds(path) > _LONGEST_SECONDS:
        raise BuildError(f"{path} lasts longer than an hour", fix="split it")
    try:
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise _unreadable(path, getattr(error, "error_string", str(error))) from None
    if not channels.size or not np.isfinite(channels).all():
        raise _unreadable(path, "it holds NaN or infinity" if channels.size else "it is empty")
    wave: Array = channels.mean(1) if own_rate == rate else soxr.resample(channels.mean(1), own_rate, rate)
    return wave


def _unreadable(path: str, reason: str) -> BuildError:
    if placeholder := describe_placeholder(Path(path)):
        return BuildError(f"the clip {path} cannot be read: {placeholder[0]}", fix=placeholder[1])
    return BuildError(f"the clip {path} cannot be read", details=[reason], fix="save it as WAV or FLAC, or remove it")


def _transcripts(data: AudioFolder, clips: Sequence[SampleFile]) -> Labels:
    texts: dict[str, str] = {}
    files = files_in(data.path, TRANSCRIPT_SUFFIXES)
    tables = [file for file in files if file.stem.rpartition("/")[2].lower() == "metadata"]
    for table in tables:
        texts |= _listed(table, clips)
    beside = {file.stem: file.path for file in files if file.name.lower().endswith(".txt")}
    for clip in clips:
        if path := beside.get(clip.stem) or beside.get(clip.name):
            texts.setdefault(clip.name, " ".join(lines_of(path)))
    missing = [clip.name for clip in clips if clip.name not in texts]
    if not missing:
        return Labels(np.array([texts[clip.name] for clip in clips], object))
    if not texts and not files:
        return Labels()
    what = f"{data.path} has {some_quoted(file.name for file in files)}, and no transcript for {some_quoted(missing)}"
    return doubtful(data, what, "give each clip a NAME.txt, or a row in metadata.csv")


def _listed(table: SampleFile, clips: Sequence[SampleFile]) -> dict[str, str]:
    """A table names a clip by its path from the table's folder, or else by a name that only one clip has."""
    folder, names = table.name.rpartition("/")[0], {clip.name for clip in clips}
    short = [(os.path.basename(name), clip.name) for clip in clips for name in (clip.name, clip.stem)]
    counts = Counter(name for name, _ in short)
    unique = {name: clip for name, clip in short if counts[name] == 1}
    texts: dict[str, str] = {}
    for row in read_rows(table.path, _FILE_COLUMNS):
        where = f"{table.path}, line {row.line}"
        file, text = (
            next((row.cells[c] for c in kind if c in row.cells), None) for kind in (_FILE_COLUMNS, _TEXT_COLUMNS)
        )
        if text is None:
            raise BuildError("no column holds the transcripts", where=where, fix=f'name it "{_TEXT_COLUMNS[0]}"')
        written = unicodedata.normalize("NFC", file or "").replace("\\", "/")
        path = Path(folder, written).as_posix()
        clip = path if path in names else unique.get(os.path.basename(written))
        if clip is None:
            raise BuildError(f'there is no clip "{written}"', where=where, fix="correct the name, or remove the row")
        if texts.setdefault(clip, text) != text:
            raise BuildError(f'"{written}" has two transcripts', where=where, fix="remove one")
    return texts
