import os

import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from pipeline.errors import BuildError
from pipeline.onnx_io.reader import read_model
from pipeline.onnx_io.wire import header
from pipeline.onnx_io.writer import write_model
from tests.onnx_io.model_files import UNKNOWN_FIELDS, WEIGHT, every_tensor, holding, loaded, models, scratch, take_in
from tests.real_models import corpus

TEXT = (
    '<ir_version: 10, opset_import: ["" : 17]> g (float[N,2] x) => (float[N,2] y) '
    '<float[2] w = {1.5, 2}, int64 k = {7}> { y = Add <a = [1, 2], s = "é"> (x, w) }'
)


def everywhere():
    constant = helper.make_node("Constant", [], ["c"], value=WEIGHT)
    branch = holding(WEIGHT, nodes=[constant]).graph
    model = holding(WEIGHT, nodes=[constant, helper.make_node("If", ["b"], ["y"], then_branch=branch)])
    model.functions.add(name="f", domain="local", node=[constant])
    return model


def field(number, payload):
    return header(number, len(payload)) + payload


def assert_read_as_onnx_does(data, folder):
    """Whatever is accepted is what onnx reads, and stays so when written. Returns whether it was accepted."""
    (folder / "m.onnx").write_bytes(data)
    try:
        skeleton, _ = take_in(folder / "m.onnx", folder / "store")
    except BuildError as error:
        assert "m.onnx" in str(error)
        return False
    expected = onnx.load(folder / "m.onnx")
    write_model(skeleton, folder / "store", folder / "out.onnx")
    written = onnx.load(folder / "out.onnx")
    for tensor in (*every_tensor(expected), *every_tensor(written)):
        tensor.data_location = tensor.data_location  # stating the default changes nothing
    assert written.SerializeToString() == expected.SerializeToString()
    write_model(skeleton, folder / "store", folder / "out.onnx", external=True)
    assert b".blob" not in (folder / "out.onnx").read_bytes()
    return True


@given(models())
@pytest.mark.slow
def test_onnx_loads_a_skeleton_back_into_the_model(model):
    with scratch() as folder:
        onnx.save(model, folder / "m.onnx")
        assert loaded(read_model(folder / "m.onnx"), folder).SerializeToString() == model.SerializeToString()


def test_large_tensors_stay_on_disk_in_constants_subgraphs_and_functions(tmp_path):
    onnx.save(everywhere(), tmp_path / "m.onnx")
    assert read_model(tmp_path / "m.onnx").ByteSize() < len(WEIGHT.raw_data)


@pytest.mark.parametrize("name", ["yolo11n.onnx", "faster-rcnn-uint8.onnx"])
def test_a_real_export_is_read_as_onnx_does(tmp_path, name):
    assert assert_read_as_onnx_does(corpus(f"models/{name}").read_bytes(), tmp_path)


def test_a_file_cut_anywhere_is_refused_or_is_a_whole_model(tmp_path):
    model = everywhere()
    data = model.SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data)
    accepted = []
    for size in reversed(range(len(data))):
        os.truncate(tmp_path / "m.onnx", size)
        try:
            read_model(tmp_path / "m.onnx")
        except BuildError as error:
            assert "m.onnx is not an ONNX model" in error.what
        else:
            accepted.append(size)
    del model.functions[:]
    assert accepted == [model.ByteSize()]  # nothing marks the end of a message


@pytest.mark.slow
def test_damage_to_any_byte_of_the_structure_is_refused_or_read_as_onnx_does(tmp_path):
    data = everywhere().SerializeToString()
    outline = data.replace(WEIGHT.raw_data, b"\xee" * len(WEIGHT.raw_data))
    verdicts = set()
    for position in (position for position, byte in enumerate(outline) if byte != 0xEE):
        for flip in (1, 2, 8, 0x80, 0xFF):
            damaged = bytearray(data)
            damaged[position] ^= flip
            verdicts.add(assert_read_as_onnx_does(damaged, tmp_path))
    assert verdicts == {True, False}


@pytest.mark.slow
@given(models(), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=3))
def test_a_spliced_file_is_refused_or_read_as_onnx_does(model, splices):
    data = bytearray(model.SerializeToString())
    for place, removed, inserted in splices:
        start = int(place**4 * len(data))
        data[start : start + removed] = inserted
    with scratch() as folder:
        assert_read_as_onnx_does(data, folder)


def _odd_encodings():
    weight = WEIGHT.SerializeToString()

    def initializer(data):
        return field(7, field(5, data))

    def attribute(data):
        return field(7, field(1, field(5, data)))

    yield "a second graph", initializer(weight)
    yield "fields out of order", initializer(field(9, WEIGHT.raw_data) + b"\x10\x01\x08\x80\x02")
    yield "raw data twice", initializer(weight + field(9, bytes(1024)))
    yield "raw and typed data", initializer(weight + field(4, bytes(1024)))
    yield "too many bytes", initializer(b"\x08\x80\x02\x10\x01" + field(9, bytes(1028)))
    yield "too few bytes", initializer(b"\x08\x80\x03\x10\x01" + field(9, bytes(1024)))
    yield "no bytes", initializer(b"\x08\x80\x03\x10\x01")
    yield "an unknown type", initializer(weight + b"\x10\x63")
    yield "a stated default location", initializer(weight + b"\x70\x00")
    yield "a tensor in two halves", attribute(field(5, weight) + field(5, field(9, bytes(1024))) + b"\xa0\x01\x04")
    yield "an attribute of no type", attribute(field(5, weight))
    yield "a group", initializer(weight) + UNKNOWN_FIELDS[-1]
    yield "a padded length", b"\x3a" + bytes([len(field(5, weight)) & 0x7F | 0x80, 0x88, 0x00]) + field(5, weight)


@pytest.mark.parametrize("tail", [pytest.param(tail, id=name) for name, tail in _odd_encodings()])
def test_an_odd_encoding_that_onnx_takes_is_read_the_same(tmp_path, tail):
    assert assert_read_as_onnx_does(holding().SerializeToString() + tail, tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"\xba" + b"\x80" * 6 + b"\x00" + whole[1:],
        lambda whole: whole[:2] + b"\x88" + b"\x80" * 6 + b"\x00" + whole[3:],
        lambda whole: whole + b"\xe3\x3e",
        lambda whole: whole + b"\xe4\x3e",
        lambda whole: whole + b"\xe3\x3e\xec\x3e",
        lambda whole: whole + b"\xe3\x3e" * 5000,
        lambda whole: whole + bytes(2),
    ],
    ids=["long tag", "long length", "open group", "unopened group", "mismatched group", "deep groups", "field 0"],
)
def test_an_encoding_that_onnx_refuses_is_refused(tmp_path, damage):
    data = holding().SerializeToString() + damage(field(7, field(5, WEIGHT.SerializeToString())))
    with pytest.raises(DecodeError):
        onnx.load_from_string(data)
    assert not assert_read_as_onnx_does(data, tmp_path)


def test_endless_nesting_is_refused(tmp_path):
    graph = field(5, WEIGHT.SerializeToString())
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    assert not assert_read_as_onnx_does(holding().SerializeToString() + field(7, graph), tmp_path)


@pytest.mark.parametrize("weights", [[], [WEIGHT]], ids=["small", "large"])
def test_the_limit_on_subgraphs_is_exact_and_named(tmp_path, weights):
    def nested(levels):
        graph = (model := holding(*weights)).graph
        for _ in range(levels):
            graph = graph.node.add().attribute.add().g
        graph.output.append(onnx.helper.make_tensor_value_info("y", TensorProto.FLOAT, [2]))
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        return tmp_path / "m.onnx"

    assert read_model(nested(31)).graph.node
    for levels in (32, 40):
        with pytest.raises(BuildError, match="limit of 31 levels of subgraphs"):
            read_model(nested(levels))


def test_a_single_file_past_two_gigabytes_is_refused(tmp_path):
    size = 1_200_000_000
    head = TensorProto(dims=[size], data_type=TensorProto.UINT8).SerializeToString() + header(9, size)
    head = header(5, len(head) + size) + head
    with open(tmp_path / "m.onnx", "wb") as file:
        file.write(holding().SerializeToString())
        for _ in range(2):
            file.write(header(7, len(head) + size) + head)
            file.truncate(file.seek(size, 1))
    with pytest.raises(BuildError, match="2 GB"):
        read_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>" + b"x" * 5000, "HTML page"),
        (b"PK\x03\x04" + bytes(5000), "zip archive"),
        (b"\x1c\0\0\0TFL3" + bytes(5000), "TFLite"),
        (TEXT.encode(), ".onnxtxt"),
        (b"\x89PNG\r\n\x1a\n" * 500, "another format"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named(tmp_path, content, named):
    (tmp_path / "blob").write_bytes(content)
    with pytest.raises(BuildError, match=r"^net\.onnx is not an ONNX model") as caught:
        read_model(tmp_path / "blob", name="net.onnx")
    assert named in str(caught.value)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(BuildError, match=r"m\.onnx is missing"):
        read_model(tmp_path / "m.onnx")
    with pytest.raises(BuildError, match="is a folder"):
        read_model(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_read_in_any_encoding(tmp_path, encoding):
    (tmp_path / "m.ONNXTXT").write_bytes(TEXT.replace("> ", ">\r\n").encode(encoding))
    assert read_model(tmp_path / "m.ONNXTXT") == onnx.parser.parse_model(TEXT)


@settings(max_examples=400)
@given(
    st.integers(0, len(TEXT)), st.integers(0, 9), st.sampled_from([*'{}<>[]()"\\,=:.-e@#é\0', "", "9" * 400, "1e999"])
)
def test_damaged_text_is_refused_by_name_or_read_as_onnx_does(start, removed, inserted):
    text = TEXT[:start] + inserted + TEXT[start + removed :]
    with scratch() as folder:
        (folder / "m.onnxtxt").write_text(text, encoding="utf-8")
        try:
            model = read_model(folder / "m.onnxtxt")
        except BuildError as error:
            assert "m.onnxtxt" in error.what
        else:
            assert model == onnx.parser.parse_model(text)


def test_bytes_of_its_own_do_not_excuse_a_tensor_that_is_marked_external(tmp_path):
    model = holding(WEIGHT)
    model.graph.initializer[0].data_location = TensorProto.EXTERNAL
    assert not assert_read_as_onnx_does(model.SerializeToString(), tmp_path)
