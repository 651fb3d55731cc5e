import pytest

from pipeline.errors import BuildError
from pipeline.store.journal import Journal


def write(path, *entries):
    journal = Journal(path, writable=True)
    for entry in entries:
        journal.put(*entry)
        journal.flush()
    journal.close()


def test_a_cut_at_any_byte_keeps_the_entries_before_it_and_takes_new_ones(tmp_path):
    path = tmp_path / "journal"
    write(path, *(("t", key, [key]) for key in "abc"))
    whole = path.read_bytes()
    kept = set()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        write(path, ("t", "z", ["z"]))
        table = Journal(path, writable=False).tables["t"]
        assert all(value == [key] for key, value in table.items())
        kept.add("".join(table))
    assert kept == {"z", "az", "abz", "abcz"}


def test_overwritten_entries_are_dropped(tmp_path):
    path = tmp_path / "journal"
    write(path, *(("t", "key", number) for number in range(1000)), ("t", "gone", 1), ("t", "gone", None))
    assert Journal(path, writable=False).tables["t"] == {"key": 999}
    assert path.stat().st_size < 100


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "journal"
    write(path, ("journal", "format", 2))
    before = path.read_bytes()
    with pytest.raises(BuildError, match="format 2"):
        Journal(path, writable=True)
    assert path.read_bytes() == before
