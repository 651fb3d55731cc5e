import io
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.store.digest import HashingWriter, copy_hashing
from pipeline.store.files import CHUNK_BYTES, copy_file
from tests.helpers import sha256

DATA = random.Random(0).randbytes(2 * CHUNK_BYTES + 77)
sizes = st.sampled_from([0, 1, 5000, (256 << 10) - 1, 256 << 10, CHUNK_BYTES - 1, CHUNK_BYTES, len(DATA) - 9])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "source"
    path.write_bytes(DATA)
    return path


@settings(max_examples=40)
@given(
    pieces=st.lists(
        st.tuples(st.sampled_from(["write", "view", "copy", "flush"]), st.integers(0, 9), sizes), max_size=6
    )
)
def test_any_mixture_of_writes_and_copies_gives_its_bytes_and_their_hash(source, pieces):
    path, expected = source.with_name("written"), b""
    with HashingWriter(path) as writer, io.FileIO(source) as file:
        for how, start, size in pieces:
            expected += (data := DATA[start : start + size])
            if how == "copy":
                file.seek(start)
                writer.copy(file, size, int)
            elif how == "view":
                writer.write(view := memoryview(bytearray(data)))
                view[:] = bytes(size)  # the caller may reuse its memory at once
            else:
                writer.write(data)
            if how == "flush":
                writer.flush()
                assert path.read_bytes() == expected
            assert writer.size == len(expected)
        assert writer.finish() == sha256(expected)
    assert path.read_bytes() == expected


@pytest.mark.parametrize("start", [0, len(DATA) - 10])
def test_a_source_that_ends_too_early_is_named_and_leaves_no_file(source, tmp_path, start):
    with (
        pytest.raises(OSError, match="ends too early") as raised,
        HashingWriter(tmp_path / "copy") as writer,
        io.FileIO(source) as file,
    ):
        file.seek(start)
        writer.copy(file, len(DATA) - start + 1, int)
    assert raised.value.filename == str(source) and not list(tmp_path.iterdir())


def test_a_copy_is_whole_also_where_the_kernel_gives_up_midway(source, tmp_path, monkeypatch):
    def give_up(reader, writer, count):
        os.write(writer, os.read(reader, 1000))
        raise OSError(18, "Invalid cross-device link")

    assert copy_hashing(source, tmp_path / "hashed") == sha256(DATA)
    copy_file(source, tmp_path / "kernel")
    monkeypatch.setattr(os, "copy_file_range", give_up, raising=False)
    copy_file(source, tmp_path / "plain")
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {DATA}


def test_a_large_file_is_copied_by_a_python_without_copy_file_range(tmp_path, monkeypatch):
    monkeypatch.delattr("os.copy_file_range", raising=False)
    (tmp_path / "a").write_bytes(DATA)
    copy_file(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == DATA
