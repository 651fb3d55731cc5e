import shutil
from contextlib import ExitStack
from dataclasses import replace

import jiwer
import numpy as np
import pytest

from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import AudioFolder, TextFile
from pipeline.manifest.model import Accuracy
from pipeline.measure.accuracy import default_session
from pipeline.measure.generation import Perplexity, WordErrorRate, word_errors
from pipeline.measure.score import Score, require_passed
from pipeline.search.gate import Gate
from tests.checks.chains import build
from tests.data import speech
from tests.models import parse, with_weights

TEXTS = ["one two three four five one two three four five two three", "two three four", "three four", "five"]
SAID = {"a.wav": "one two three", "b.flac": "five four", "c.ogg": "two two four one"}
WRITTEN = ["One, two... three!", "five", "two three four one"]


def text_file(folder, texts=TEXTS):
    (folder / "lines.txt").write_text("\n".join(texts))
    return TextFile("lines", str(folder / "lines.txt"), side_files=speech.save_side_files(folder))


def clips(folder):
    for (name, text), rate, written in zip(SAID.items(), (8000, 48000, 16000), WRITTEN, strict=True):
        speech.save_clip(folder / "clips" / name, text, rate, channels=rate // 48000 + 1)
        (folder / "clips" / name).with_suffix(".txt").write_text(written)
    return AudioFolder("clips", str(folder / "clips"), side_files=speech.save_side_files(folder))


def scored(kind, folder, models, accuracy, artifacts=None, shared=None):
    chains, sessions = {}, {}
    with ExitStack() as stack:
        for name, model in models.items():
            (folder / name).mkdir(exist_ok=True)
            chains[name], _ = build(folder / name, model)
            path = folder / f"{name}.onnx"
            path.write_bytes((artifacts or {}).get(name, model).SerializeToString())
            sessions[name] = stack.enter_context(default_session(path))
        return kind(chains, accuracy, shared).score(sessions)


@pytest.mark.parametrize("pasts", [[True], [False], [False, True]])
def test_perplexity_is_that_of_the_whole_texts_however_the_decoder_is_split(tmp_path, pasts):
    models = {f"part{at}": speech.language_model(past) for at, past in enumerate(pasts)}
    score = scored(Perplexity, tmp_path, models, Accuracy(text_file(tmp_path), "perplexity", max_drop=0))
    assert score.source == score.artifact == pytest.approx(speech.perplexity_of(TEXTS), rel=1e-5)
    assert score.settles


def test_perplexity_shows_a_cache_that_is_not_read(tmp_path):
    broken = speech.language_model()
    concat = next(node for node in broken.graph.node if node.op_type == "Concat")
    concat.input[0] = "forgotten"
    broken.graph.node.insert(0, parse("g (float x) => (float y) { y = Neg(x) }").graph.node[0])
    broken.graph.node[0].input[0], broken.graph.node[0].output[0] = "past_key_values.0.key", "forgotten"
    accuracy = Accuracy(text_file(tmp_path), "perplexity", max_drop=0.01)
    score = scored(Perplexity, tmp_path, {"m": speech.language_model()}, accuracy, {"m": broken})
    assert abs(score.artifact - score.source) > 0.05
    assert score.passed == (score.artifact < score.source)


@pytest.mark.parametrize(("source", "artifact", "passes"), [(8, 8.1, True), (8, 8.5, False), (500, 505, True)])
def test_a_drop_in_percent_follows_the_sources_perplexity(source, artifact, passes):
    accuracy = Accuracy("a.txt", "perplexity", max_drop=0.02, is_drop_relative=True)
    score = Score(accuracy, "a.txt", 9, True, source, artifact, "onnxruntime", [], [])
    assert score.passed == passes
    assert score.record["max_drop"] == Gate(accuracy, source).allowed_loss == pytest.approx(source / 50)
    if not passes:
        with pytest.raises(BuildError, match=r"max_drop is 0\.16, which is 2% of"):
            require_passed(score)


@pytest.mark.parametrize(("drop", "message"), [("2 %", ""), ("0.02", "no percentage"), ("200%", "at most")])
def test_a_manifest_gives_the_drop_in_percent(zoo, drop, message):
    text_file(zoo.root)
    zoo.save("m.onnx", speech.language_model())
    zoo.manifest(
        f"""
        data.lines = {{ text = "lines.txt", tokenizer = "tokenizer.json" }}
        models.m.source = {{ path = "m.onnx" }}
        models.m.accuracy = {{ inputs = "data:lines", metric = "perplexity", max_drop = "{drop}" }}
        models.m.targets.onnx = {{}}
        """
    )
    if message:
        assert message in zoo.fails().output
        return
    zoo.doit()
    recorded = zoo.json("dist/m/onnx/checks.json")["accuracy"]
    assert recorded["max_drop"] == pytest.approx(speech.perplexity_of(TEXTS) / 50, rel=1e-4)


def test_a_subset_is_scored_alone_and_the_source_reads_each_sample_once(tmp_path):
    shared, models, data = tmp_path / "shared", {"m": speech.language_model()}, text_file(tmp_path)
    shared.mkdir()
    for subset in ((0, 2), (1, 2)):
        score = scored(Perplexity, tmp_path, models, Accuracy(data, "perplexity", subset=subset), shared=shared)
        assert score.artifact == pytest.approx(speech.perplexity_of([TEXTS[at] for at in subset]), rel=1e-5)
        assert score.source == score.artifact
    assert len(list(shared.iterdir())) == 3


def test_a_language_model_that_only_guesses_makes_no_gate(tmp_path):
    accuracy = Accuracy(text_file(tmp_path, ["five four three two one"] * 2), "perplexity", max_drop=1)
    with pytest.raises(BuildError, match="the source is near chance"):
        require_passed(scored(Perplexity, tmp_path, {"m": speech.language_model()}, accuracy))


@pytest.mark.parametrize("pasts", [[True], [False], [True, False]])
def test_wer_is_jiwers_through_all_parts(tmp_path, pasts):
    models = {f"part{at}": speech.speech_decoder(past) for at, past in enumerate(pasts)} | {"ears": speech.encoder()}
    score = scored(WordErrorRate, tmp_path, models, Accuracy(clips(tmp_path), "wer", max=0.2))
    assert score.source == score.artifact == jiwer.wer(["one two three", *WRITTEN[1:]], list(SAID.values())) == 2 / 8
    with pytest.raises(BuildError, match="the source misses that bound itself") as caught:
        require_passed(score)
    assert 'b.flac: the artifact gives "five four" for "five"' in str(caught.value)


def test_wer_of_ctc_drops_repeats_and_blanks(tmp_path):
    model = parse(
        """g (float[1, 3200] input_values) => (float[1, 4, 8] logits) {
            words = Reshape(input_values, shape) levels = MatMul(words, mean)
            gap = Sub(levels, tokens) square = Mul(gap, gap) logits = Neg(square) }"""
    )
    weights = {"shape": np.array([1, 4, -1]), "mean": np.full((800, 1), 1 / 80, np.float32)}
    data = clips(tmp_path)
    (tmp_path / "vocab.json").write_text('{"<pad>": 0, "ONE|": 3, "TWO|": 4, "THREE|": 5, "FOUR|": 6, "FIVE|": 7}')
    data.side_files["vocab.json"] = str(tmp_path / "vocab.json")
    models = {"m": with_weights(model, tokens=np.arange(8, dtype=np.float32), **weights)}
    assert scored(WordErrorRate, tmp_path, models, Accuracy(data, "wer")).artifact == 2 / 8


def test_case_and_punctuation_are_no_errors():
    assert word_errors("It\u2019s well-known, isn't it?", "its well known  isnt IT") == 0
    assert (word_errors("", "two words"), word_errors("a b c", ""), word_errors("a b c", "a x c d")) == (2, 3, 2)


def test_a_decoder_is_fed_what_the_encoder_and_its_own_cache_give(tmp_path):
    models = {"encoder": speech.encoder(), "decoder": speech.speech_decoder()}
    for name, model in models.items():
        (tmp_path / f"{name}.onnx").write_bytes(model.SerializeToString())
    data = replace(clips(tmp_path), part="decoder", parts={name: str(tmp_path / f"{name}.onnx") for name in models})
    stream = read_samples(data, models["decoder"])
    whole, last, *others = stream
    assert len(stream) == 6 == len(others) + 2
    np.testing.assert_allclose(whole["encoder_hidden_states"].ravel(), [3, 4, 5, 1, 1], atol=0.01)
    assert (whole["input_ids"].tolist(), whole["past_key_values.0.key"].size) == ([[0, 3, 4, 5]], 0)
    assert last["input_ids"].tolist() == [[5]]
    np.testing.assert_array_equal(last["past_key_values.0.key"][0], speech.EMBEDDING[[0, 3, 4]])
    assert [feed["input_ids"].tolist() for feed in stream.only([3])] == [others[1]["input_ids"].tolist()]


MANIFEST = """
[zoo]
plugins = ["mine.py"]

[data.clips]
audio = "clips"

[models.m]
source = { path = "export.zip" }
parts.decoder.member = "decoder.onnx"
parts.encoder.member = "encoder.onnx"
files."tokenizer.json".member = "tokenizer.json"
files."config.json".member = "config.json"
files."preprocessor_config.json" = "export/preprocessor_config.json"
verify.inputs = "data:clips"
accuracy = { inputs = "data:clips", metric = "wer", max_drop = 0.02 }

[models.m.targets.onnxruntime]
steps = [{ use = "quantize", calibration = "data:clips" }]
parts.encoder.steps = []
"""
DEAFEN = """
import onnx
from pipeline import step

@step(changes="results")
def deafen(model: onnx.ModelProto):
    next(node for node in model.graph.node if node.op_type == "Max").op_type = "Min"
"""


@pytest.fixture
def transcriber(zoo):
    clips(zoo.root)
    speech.save_side_files(zoo.root / "export")
    zoo.save("export/encoder.onnx", speech.encoder())
    zoo.save("export/decoder.onnx", speech.speech_decoder())
    shutil.make_archive(zoo.root / "export", "zip", zoo.root / "export")
    zoo.write("mine.py", DEAFEN)
    zoo.manifest(MANIFEST)


@pytest.mark.slow
def test_a_search_times_a_decoder_on_what_its_encoder_gives(zoo, transcriber):
    decoder = speech.speech_decoder()
    (states,) = (value for value in decoder.graph.input if value.name == "encoder_hidden_states")
    states.type.tensor_type.shape.dim[1].dim_param = "frames"
    zoo.save("export/decoder.onnx", decoder)
    shutil.make_archive(zoo.root / "export", "zip", zoo.root / "export")
    told = zoo.zoomake("optimize", "m", "--dry-run", "--time-limit", "1s").stdout
    assert '"encoder_hidden_states" [1, 5, 1]' in told


@pytest.mark.slow
def test_a_gate_across_parts_is_one_job_and_every_file_is_a_dependency(zoo, transcriber):
    cache = {"ZOOMAKE_CACHE": str(zoo.root / "cache")}
    run = zoo.doit("-n", "2", env=cache)
    assert run.with_status("ran", "accuracy") == ["accuracy:m:onnxruntime"]
    checks = zoo.json("dist/m/onnxruntime/checks.json")
    assert checks["accuracy"] | {"source": 0.25, "artifact": 0.25, "lower_is_better": True} == checks["accuracy"]
    assert zoo.json("dist/index.json")["artifacts"][0]["verified_by"] == "accuracy"
    assert zoo.doit().did_nothing
    zoo.zoomake("gc")
    assert zoo.doit().did_nothing

    shutil.rmtree(zoo.root / "build")
    assert "accuracy:m:onnxruntime" in zoo.zoomake("plan").stdout
    assert not zoo.doit(env=cache).with_status("ran", "accuracy")

    zoo.write("clips/b.txt", "five four")
    assert "wer 0.1111" in zoo.doit().stdout
    zoo.edit("export/preprocessor_config.json", "8000", "7999")
    assert len(zoo.doit().with_status("ran", "step")) == 2

    good = zoo.sums()
    zoo.edit("models.toml", "steps = []", 'steps = ["deafen"]')
    run = zoo.fails()
    assert run.with_status("failed") == ["accuracy:m:onnxruntime"] and zoo.sums() == good
    assert "in wer the artifact scores 1.0000 and the source 0.1111" in run.stderr

    zoo.edit("models.toml", "max_drop", "min")
    assert "in wer lower is better" in zoo.fails().stderr


@pytest.mark.slow
def test_perplexity_is_measured_in_the_backends_runtime_and_in_real_fp16(zoo):
    pytest.importorskip("openvino")
    text_file(zoo.root)
    zoo.save("m.onnx", speech.language_model())
    zoo.manifest(
        """
        data.lines = { text = "lines.txt", tokenizer = "tokenizer.json" }
        [models.m]
        source = { path = "m.onnx" }
        verify.inputs = "data:lines"
        accuracy = { inputs = "data:lines", metric = "perplexity", max_drop = 0.05 }
        targets = { openvino = {}, onnxruntime.steps = ["to_fp16"] }
        """
    )
    zoo.doit()
    plain, halves = (zoo.json(f"dist/m/{name}/checks.json")["accuracy"] for name in ("openvino", "onnxruntime"))
    assert "openvino" in plain["runtime"].lower()
    assert plain["artifact"] == pytest.approx(speech.perplexity_of(TEXTS), rel=1e-4)
    assert "real FP16" in str(halves) and halves["artifact"] != halves["source"]
