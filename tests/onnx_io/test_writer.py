import os

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from pipeline.errors import BuildError
from pipeline.onnx_io import writer
from pipeline.onnx_io.writer import write_model
from tests.helpers import sha256
from tests.models import parse
from tests.onnx_io.model_files import every_tensor, loaded, models, save_external, scratch, take_in
from tests.oracle import run

LAYOUTS = {"one file": lambda index: "m.data", "a file each": lambda index: f"weights/{index}"}


def skeleton_of(model, folder, layout=""):
    if layout:
        save_external(model, folder, LAYOUTS[layout])
    else:
        onnx.save(model, folder / "m.onnx")
    (folder / "out").mkdir()
    return take_in(folder / "m.onnx", folder / "store")[0]


def with_plain_bytes(model):
    """The same values, whether they were stored as bytes or as typed numbers."""
    for tensor in every_tensor(model):
        tensor.ClearField("data_location")
        if tensor.data_type != TensorProto.STRING:
            assert not tensor.external_data
            tensor.raw_data = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
            tensor.ClearField(onnx.helper.tensor_dtype_to_field(tensor.data_type))
    return model.SerializeToString()


def hashes(folder):
    return {path.name: sha256(path.read_bytes()) for path in folder.iterdir()}


def adder():
    model = parse("g (float[512,512] x) => (float[512,512] y) { a = Add(x, u) b = Mul(a, v) y = Sub(b, w) }")
    for name, shape in (("u", [512]), ("v", [512, 512]), ("w", [512])):
        values = np.random.default_rng(ord(name)).random(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


@given(models(), st.sampled_from(["", *LAYOUTS]))
@pytest.mark.slow
def test_a_single_file_is_what_onnx_would_serialize(model, layout):
    with scratch() as folder:
        written = write_model(skeleton_of(model, folder, layout), folder / "store", folder / "out/model.onnx")
        assert (folder / "out/model.onnx").read_bytes() == model.SerializeToString()
        assert written == hashes(folder / "out")


@given(models(), st.sampled_from(["", *LAYOUTS]))
@pytest.mark.slow
def test_onnx_loads_the_same_model_from_a_data_file(model, layout):
    with scratch() as folder:
        skeleton = skeleton_of(model, folder, layout)
        before = skeleton.SerializeToString()
        written = write_model(skeleton, folder / "store", folder / "out/model.onnx", external=True)
        assert with_plain_bytes(onnx.load(folder / "out/model.onnx")) == with_plain_bytes(model)
        assert written == hashes(folder / "out")
        assert skeleton.SerializeToString() == before


def test_the_output_does_not_depend_on_how_the_source_was_laid_out():
    written = []
    for layout in ("", *LAYOUTS):
        with scratch() as folder:
            skeleton = skeleton_of(adder(), folder, layout)
            written.append(write_model(skeleton, folder / "store", folder / "out/model.onnx", external=True))
    assert written[0] == written[1] == written[2]


def test_a_data_file_is_aligned_replaced_whole_and_runs(tmp_path):
    skeleton, path = skeleton_of(adder(), tmp_path), tmp_path / "out/model.onnx"
    for _ in range(2):
        write_model(skeleton, tmp_path / "store", path, external=True)
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    assert [onnx.external_data_helper.ExternalDataInfo(tensor).offset for tensor in tensors] == [0, 4096, 4096 + 2**20]
    assert (tmp_path / "out/model.onnx.data").stat().st_size == 4096 + 2**20 + 2048
    onnx.checker.check_model(path, full_check=True)
    feeds = {"x": np.ones((512, 512), np.float32)}
    np.testing.assert_array_equal(run(str(path), feeds)["y"], run(adder(), feeds)["y"])


def test_a_data_file_appears_exactly_when_one_file_is_too_small(tmp_path, monkeypatch):
    skeleton, path = skeleton_of(adder(), tmp_path), tmp_path / "out/model.onnx"
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", adder().ByteSize())
    assert list(write_model(skeleton, tmp_path / "store", path)) == ["model.onnx"]
    monkeypatch.setattr(writer, "PROTOBUF_LIMIT", adder().ByteSize() - 1)
    assert list(write_model(skeleton, tmp_path / "store", path)) == ["model.onnx", "model.onnx.data"]
    assert loaded(onnx.load(path, load_external_data=False), path.parent) == adder()
    with pytest.raises(BuildError, match="external_data = true"):
        write_model(skeleton, tmp_path / "store", path, external=False)


def test_weights_that_were_cut_meanwhile_leave_no_file(tmp_path):
    skeleton = skeleton_of(adder(), tmp_path)
    os.truncate(next((tmp_path / "store").iterdir()), 5000)
    with pytest.raises(OSError, match="ends too early"):
        write_model(skeleton, tmp_path / "store", tmp_path / "out/model.onnx")
    assert os.listdir(tmp_path / "out") == []
