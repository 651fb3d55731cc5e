"""Models whose weights lie in other files."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from pipeline.api import declaration
from pipeline.errors import BuildError
from pipeline.onnx_io.external import ingest
from pipeline.onnx_io.reader import read_skeleton
from pipeline.onnx_io.weights import weights_in
from pipeline.onnx_io.wire import PROTOBUF_LIMIT
from pipeline.onnx_io.writer import write_model
from pipeline.steps.rename import rename
from pipeline.work.edit import run_step, save_skeleton
from tests.models import parse
from tests.onnx_io.model_files import WEIGHT, holding, loaded, save_external, take_in
from tests.oracle import run


def _external(folder, place="initializer", **entries):
    """A model whose one weight has these external-data entries, beside a good data file."""
    (folder / "w").write_bytes(WEIGHT.raw_data)
    tensor = TensorProto(
        name="w", dims=entries.pop("dims", [256]), data_type=entries.pop("data_type", 1), data_location=1
    )
    for key, value in ({"location": "w"} | entries).items():
        tensor.external_data.add(key=key, value=value)
    model = holding()
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "sparse":
        model.graph.sparse_initializer.add(values=tensor)
    elif place == "default":
        model.functions.add().attribute_proto.append(helper.make_attribute("a", tensor))
    elif place == "training":
        model.training_info.add().algorithm.initializer.append(tensor)
    else:
        model.graph.node.add().attribute.add(t=tensor, type=onnx.AttributeProto.INT)
    (folder / "m.onnx").write_bytes(model.SerializeToString().replace(b"NOT-UTF8", b"\xff" * 8))
    return folder / "m.onnx"


@pytest.mark.parametrize("place", ["initializer", "sparse", "default", "training", "mistyped attribute"])
@pytest.mark.parametrize("location", ["../private", "a/../../private", "{root}/private", "..\\private", "C:\\w"])
def test_a_location_cannot_leave_the_folder(tmp_path, place, location):
    (tmp_path / "private").write_bytes(WEIGHT.raw_data)
    (tmp_path / "model").mkdir()
    path = _external(tmp_path / "model", place, location=location.format(root=tmp_path))
    with pytest.raises(BuildError, match="outside its folder"):
        take_in(path, tmp_path / "store")


@pytest.mark.parametrize(
    "entries",
    [
        {"location": "missing"},
        {"location": ""},
        {"location": "."},
        {"location": "w\0"},
        {"location": "w" * 5000},
        {"location": "NOT-UTF8"},
        {"location": "loop"},
        {"offset": "4"},
        {"offset": "-4"},
        {"offset": "x"},
        {"offset": "9" * 30},
        {"length": "1020"},
        {"length": "1028"},
        {"dims": [-16, -16]},
        {"dims": [-1]},
        {"data_type": 99},
        {"data_type": TensorProto.STRING},
    ],
    ids=lambda entries: str(entries)[:30],
)
def test_a_bad_reference_is_refused_by_name(tmp_path, entries):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(BuildError) as caught:
        take_in(_external(tmp_path, **entries), tmp_path / "store")
    assert "m.onnx" in str(caught.value)


@pytest.mark.parametrize(
    "entries", [{}, {"location": "./w"}, {"length": "0"}, {"offset": "0", "checksum": "00"}], ids=str
)
def test_offset_and_length_may_be_left_out(tmp_path, entries):
    skeleton, is_single_file = take_in(_external(tmp_path, **entries), tmp_path / "store")
    assert (loaded(skeleton, tmp_path / "store"), is_single_file) == (holding(WEIGHT), False)


def test_a_snapshot_of_links_into_one_folder_is_followed(tmp_path):
    model = parse("g () => (float[2] w) {}")
    model.graph.initializer.append(WEIGHT)
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    save_external(model, tmp_path / "blobs", lambda index: "w")
    for name in ("m.onnx", "w"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    assert loaded(take_in(tmp_path / "snapshot/m.onnx", tmp_path / "store")[0], tmp_path / "store") == model


@pytest.mark.parametrize("location", ["link", "folder/bb/data"])
def test_a_link_beside_the_model_may_lead_anywhere(tmp_path, location):
    for folder in ("blobs/aa", "blobs/bb", "snapshot"):
        (tmp_path / folder).mkdir(parents=True)
    _external(tmp_path / "blobs/aa", location=location)
    (tmp_path / "blobs/aa/w").rename(tmp_path / "blobs/bb/data")
    for name, target in {"m.onnx": "../blobs/aa/m.onnx", "link": "../blobs/bb/data", "folder": "../blobs"}.items():
        (tmp_path / "snapshot" / name).symlink_to(target)
    skeleton, _ = take_in(tmp_path / "snapshot/m.onnx", tmp_path / "store")
    assert loaded(skeleton, tmp_path / "store") == holding(WEIGHT)


def test_a_link_to_weights_that_were_not_fetched_is_named(tmp_path):
    (tmp_path / "link").symlink_to(".git/annex/objects/absent")
    with pytest.raises(BuildError, match="a link that leads to no file"):
        take_in(_external(tmp_path, location="link"), tmp_path / "store")


def test_a_tensor_past_two_gigabytes_is_edited_without_being_copied(tmp_path):
    size = PROTOBUF_LIMIT + 9
    with open(tmp_path / "w.blob", "wb") as sparse:
        sparse.seek(size - 1)
        sparse.write(b"\x2a")
    model = parse("g (int64[1] at) => (uint8[1] y) { y = Gather(w, at) }")
    weight = model.graph.initializer.add(name="w", dims=[size], data_type=TensorProto.UINT8, data_location=1)
    weight.external_data.add(key="location", value="w")
    (tmp_path / "m.blob").write_bytes(model.SerializeToString())

    skeleton, _ = ingest(tmp_path / "m.blob", "m.onnx", lambda location: tmp_path / "w.blob")
    with weights_in(tmp_path) as store:
        save_skeleton(skeleton, store, tmp_path / "source.onnx")
    saved, _ = run_step(declaration(rename), {"names": {"y": "z"}}, tmp_path / "source.onnx", tmp_path / "1.onnx", {})

    assert (saved.blobs, saved.flaws) == (["w.blob"], {})
    assert run(str(tmp_path / "1.onnx"), {"at": np.array([size - 1])})["z"] == [42]
    with pytest.raises(BuildError, match=r"takes 2\.1 GB"):
        write_model(read_skeleton(tmp_path / "1.onnx"), tmp_path, tmp_path / "out.onnx", external=False)
