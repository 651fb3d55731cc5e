import numpy as np
import pytest
import soundfile

from pipeline.data.audio_features import LogMel, Waveform
from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import AudioFolder
from tests.data import speech


def stream(folder, files=(), clips=("a.wav", "deep/b.wav"), **settings):
    for name in clips:
        speech.save_clip(folder / "clips" / name, "one two")
    for name, text in dict(files).items():
        (folder / "clips" / name).write_text(text)
    data = AudioFolder("clips", str(folder / "clips"), side_files=speech.save_side_files(folder), **settings)
    return read_samples(data, speech.encoder())


def test_whispers_features_are_those_of_transformers():
    """The figures are those of WhisperFeatureExtractor in transformers 4.57, for the same sweep."""
    time = np.arange(16000) / 16000
    features = LogMel(16000, 80, 400, 160, 30).features(np.sin(2 * np.pi * 3500 * time**2).astype(np.float32), 3000)
    assert features.shape == (80, 3000)
    found = [features.mean(), features.max(), features[20, 11], features[58, 50], features[75, 95]]
    np.testing.assert_allclose(found, [-0.4208, 1.57438, 1.53914, 1.44432, 1.41962], atol=1e-4)


def test_a_rate_of_zero_is_refused_by_its_file(tmp_path):
    (tmp_path / "settings.json").write_text('{"sampling_rate": 0}')
    data = AudioFolder("clips", str(tmp_path), side_files={"preprocessor_config.json": str(tmp_path / "settings.json")})
    with pytest.raises(BuildError, match=r"settings\.json is not the settings"):
        read_samples(data, speech.encoder())


def test_a_waveform_is_normalized_before_it_is_padded():
    np.testing.assert_allclose(Waveform(8000, True).features(np.float32([1, 3]), 3), [-1, 1, 0], atol=1e-6)


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.WAV", 44100, 2), ("a.flac", 16000, 1), ("a.mp3", 48000, 2)])
def test_a_clip_sounds_the_same_in_any_format(tmp_path, name, rate, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * 2 // 5) / rate)

    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips" / name, np.tile(tone(rate)[:, None], channels), rate)
    (feed,) = stream(tmp_path, clips=())
    np.testing.assert_allclose(feed["input_values"][0, 400:-400], tone(8000)[400:-400], atol=0.02)


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "one", "deep/b.txt": "two"},
        {"metadata.csv": "file_name,transcription\n./deep/b.wav,two\na.wav,one\n"},
        {"metadata.csv": "Text;File\ntwo;deep\\b.wav\none;a\n"},
        {"a.txt": "one", "deep/metadata.jsonl": '{"file_name": "b.wav", "text": "two"}'},
    ],
)
def test_transcripts_lie_beside_the_clips_or_in_a_table(tmp_path, files):
    assert stream(tmp_path, files).transcripts() == ["one", "two"]
    assert stream(tmp_path, files, limit=1).transcripts() == ["one"]
    assert stream(tmp_path, files, labels=False).transcripts() is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "one"}, 'no transcript for "deep/b.wav"'),
        ({"transcripts.csv": "file_name,text\na.wav,one\n"}, 'has "transcripts.csv", and no transcript'),
        ({"metadata.csv": "file_name,text\nc.wav,one\n"}, 'no clip "c.wav"'),
        ({"metadata.csv": "file_name,words\na.wav,one\n"}, "no column holds the transcripts"),
        ({"a.txt": "one", "deep/b.txt": "two", "a.wav": "RIFF"}, r"a\.wav cannot be read"),
    ],
)
def test_transcripts_are_not_dropped_in_silence(tmp_path, files, message):
    with pytest.raises(BuildError, match=message):
        stream(tmp_path, files).transcripts()


def test_a_clip_that_the_model_hears_only_in_part_cannot_be_held_to_its_transcript(tmp_path):
    speech.save_clip(tmp_path / "clips/a.wav", "one two three four five")
    with pytest.raises(BuildError, match=r"lasts 0\.5 s, and the model hears only the first 0\.4 s"):
        stream(tmp_path, {"a.txt": "one"}, clips=()).transcripts()
