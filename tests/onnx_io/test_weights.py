import os

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from pipeline.errors import BuildError
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import load_weights, read_array, take_over, weights_in, write_array
from pipeline.store.digest import blob_name, hash_file
from tests.onnx_io.model_files import arrays, holding, loaded, models, save_external, scratch, take_in


def stored(model, folder):
    onnx.save(model, folder / "m.onnx")
    return take_in(folder / "m.onnx", folder / "store")[0]


def with_arrays(*values):
    return holding(*(numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(values)))


def exactly(array):
    return array.dtype, array.shape, array.tobytes()


def noise(seed):
    return np.random.default_rng(seed).random((20, 30), np.float32)


@settings(max_examples=200)
@given(arrays)
def test_a_tensor_of_any_type_reads_as_onnx_reads_it(array):
    with scratch() as folder, weights_in(folder / "store"):
        assert exactly(read_array(stored(with_arrays(array), folder).graph.initializer[0])) == exactly(array)


@settings(max_examples=200)
@given(arrays, st.sampled_from([np.asarray, np.transpose, np.flip]))
def test_a_written_array_reads_back_before_and_after_it_settles(array, view):
    array = np.asarray(view(array))
    with scratch() as folder, weights_in(folder / "store") as store:
        model = stored(with_arrays(noise(0)), folder)
        write_array(model.graph.initializer[0], array)
        assert exactly(read_array(model.graph.initializer[0])) == exactly(array)
        blobs = store.settle(model)
        assert loaded(model, folder / "store") == with_arrays(array)
        assert blobs == [blob_name(hash_file(folder / "store" / blob)) for blob in blobs]


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.array(["a", "é"] * 900, object), id="text"),
        pytest.param(noise(0).astype(">f4"), id="big-endian"),
    ],
)
def test_arrays_that_are_not_plain_bytes_keep_their_values(tmp_path, array):
    tensor = numpy_helper.from_array(noise(1), "w")
    with weights_in(tmp_path):
        write_array(tensor, array)
        np.testing.assert_array_equal(read_array(tensor), array)
    assert tensor.name == "w"


@pytest.mark.slow
@given(models())
def test_weights_that_are_loaded_and_left_alone_are_not_stored_again(model):
    with scratch() as folder, weights_in(folder / "store") as store:
        skeleton = stored(model, folder)
        source = os.listdir(folder / "store")
        load_weights(skeleton)
        assert skeleton.SerializeToString() == model.SerializeToString()
        store.settle(skeleton)
        assert os.listdir(folder / "store") == source
        assert loaded(skeleton, folder / "store").SerializeToString() == model.SerializeToString()


def test_only_changed_weights_are_stored_even_if_they_differ_in_the_last_byte(tmp_path):
    changed = noise(1)
    changed[-1, -1] = np.nextafter(changed[-1, -1], 2, dtype=np.float32)
    model = stored(with_arrays(noise(0), noise(1)), tmp_path)
    [source] = os.listdir(tmp_path / "store")
    with weights_in(tmp_path / "store") as store:
        load_weights(model)
        model.graph.initializer[1].raw_data = changed.tobytes()
        [new] = set(store.settle(model)) - {source}
    assert (tmp_path / "store" / new).read_bytes() == changed.tobytes()
    assert loaded(model, tmp_path / "store") == with_arrays(noise(0), changed)


def test_a_weight_that_is_written_read_and_written_again_keeps_its_last_value(tmp_path):
    model = stored(with_arrays(noise(0), noise(1)), tmp_path)
    first, second = model.graph.initializer
    with weights_in(tmp_path / "store") as store:
        write_array(first, noise(2))
        write_array(second, read_array(first))
        write_array(first, read_array(first) * 2)
        store.settle(model)
    assert loaded(model, tmp_path / "store") == with_arrays(noise(2) * 2, noise(2))


def test_a_failed_edit_leaves_no_file(tmp_path):
    with pytest.raises(KeyError), weights_in(tmp_path):
        write_array(TensorProto(), noise(0))
        raise KeyError
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
@given(models(), st.booleans())
def test_another_program_s_model_is_taken_over_whole(result, external):
    with scratch() as folder, scratch() as theirs, weights_in(folder / "store") as store:
        model = stored(with_arrays(noise(0)), folder)
        if external:
            save_external(result, theirs, lambda index: f"w{index % 2}")
        else:
            onnx.save(result, theirs / "m.onnx")
        take_over(model, theirs / "m.onnx", "m.onnx")
        store.settle(model)
        store.close()
        assert loaded(model, folder / "store").SerializeToString() == result.SerializeToString()


def test_external_sparse_weights_are_taken_over(tmp_path):
    result, model = with_arrays(), onnx.ModelProto()
    result.graph.sparse_initializer.add(values=numpy_helper.from_array(noise(0).ravel(), "sparse"))
    with weights_in(tmp_path) as store:
        take_over(model, save_external(result, tmp_path, lambda index: "w"), "m.onnx")
        store.settle(model)
    assert model == result


def test_taking_over_the_same_weights_stores_nothing(tmp_path):
    model = stored(with_arrays(noise(0), noise(1)), tmp_path)
    source = os.listdir(tmp_path / "store")
    with weights_in(tmp_path / "store") as store:
        take_over(model, save_external(with_arrays(noise(1), noise(0)), tmp_path, lambda index: "w"), "m.onnx")
        assert store.settle(model) == source
    assert all(not tensor.raw_data for tensor in walk.tensors(model))


def test_taking_over_names_a_data_file_that_is_cut_short(tmp_path):
    path = save_external(with_arrays(noise(0)), tmp_path, lambda index: "w")
    os.truncate(tmp_path / "w", 100)
    with weights_in(tmp_path), pytest.raises(BuildError, match='"w" does not hold all of "w0"'):
        take_over(onnx.ModelProto(), path, "m.onnx")


def test_taking_over_reads_nothing_outside_the_model_s_folder(tmp_path):
    (tmp_path / "theirs").mkdir()
    path = save_external(with_arrays(noise(0)), tmp_path / "theirs", lambda index: "../private")
    with weights_in(tmp_path), pytest.raises(BuildError, match="outside its folder"):
        take_over(onnx.ModelProto(), path, "m.onnx")
