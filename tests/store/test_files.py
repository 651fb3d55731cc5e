import io
import random
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.store.digest import HashingWriter, copy_hashing
from pipeline.store.files import CHUNK_BYTES, copy_file
from pipeline.util import progress
from tests.helpers import sha256

DATA = random.Random(0).randbytes(2 * CHUNK_BYTES + 77)
sizes = st.sampled_from([0, 1, 5000, (256 << 10) - 1, 256 << 10, CHUNK_BYTES - 1, CHUNK_BYTES, len(DATA) - 9])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "source"
    path.write_bytes(DATA)
    return path


@pytest.mark.slow
@settings(max_examples=40)
@given(
    pieces=st.lists(
        st.tuples(st.sampled_from(["write", "view", "copy", "flush"]), st.integers(0, 9), sizes), max_size=6
    )
)
def test_any_mixture_of_writes_and_copies_gives_its_bytes_and_their_hash(source, pieces):
    assert_written_and_hashed(source, pieces)


def test_writes_and_copies_that_cross_the_buffers_give_their_bytes_and_their_hash(source):
    pieces = [
        ("write", 0, 5000),
        ("copy", 1, 256 << 10),
        ("flush", 2, 1),
        ("view", 3, CHUNK_BYTES),
        ("copy", 4, CHUNK_BYTES),
    ]
    assert_written_and_hashed(source, pieces)


def assert_written_and_hashed(source, pieces):
    path, expected = source.with_name("written"), b""
    with HashingWriter(path) as writer, io.FileIO(source) as file:
        for how, start, size in pieces:
            data = DATA[start : start + size]
            expected += data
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


@pytest.mark.parametrize("terminal", [True, False])
def test_a_large_copy_is_whole_and_has_a_bar_on_a_terminal(source, tmp_path, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_SMALLEST_BYTES", len(DATA))
    copy_file(source, tmp_path / "plain")
    assert ("source:   0%" in screen.getvalue()) == terminal
    assert copy_hashing(source, tmp_path / "hashed") == sha256(DATA)
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {DATA}
