from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.store.cache import SharedCache, file_entry, record_entry
from pipeline.store.digest import hash_bytes
from pipeline.store.storage import open_storage
from tests.s3 import READER, WRITER, use_endpoint

KEY, OTHER_KEY = hash_bytes(b"job"), hash_bytes(b"other job")
DATA = bytes(range(256)) * 400
SHA256 = hash_bytes(DATA)
RESULT = {"z": 1.5, "a": ["é", None]}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "weights").write_bytes(DATA)
    return {str(tmp_path / "weights"): SHA256}


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def connect(warnings):
    return lambda location, writable=True: SharedCache(str(location), writable=writable, warn=warnings.append)


def test_another_machine_gets_the_result_and_its_files(connect, location, files, warnings, tmp_path):
    assert connect(location).get_result(KEY) is None
    assert connect(location).put(KEY, RESULT, files)
    other = connect(location, writable=False)
    assert list(other.get_result(KEY).items()) == list(RESULT.items())
    assert other.get_file(SHA256, tmp_path / "new/copy")
    assert (tmp_path / "new/copy").read_bytes() == DATA
    assert not other.put(OTHER_KEY, RESULT, files)
    assert set(open_storage(location).listing("v1")) == {file_entry(SHA256), record_entry(KEY)}
    assert warnings == []


@pytest.mark.parametrize("writable", [True, False])
def test_a_damaged_file_is_refused_once_and_healed_by_a_writer(connect, location, files, warnings, tmp_path, writable):
    connect(location).put_files(files)
    open_storage(location).write(file_entry(SHA256), DATA[::-1])
    cache = connect(location, writable)
    assert not any(cache.get_file(SHA256, tmp_path / "new/copy") for _ in range(2))
    assert list((tmp_path / "new").iterdir()) == []
    assert len(warnings) == 1 and "damaged" in warnings[0] and SHA256 in warnings[0]
    assert cache.put_files(files) == writable
    assert open_storage(location).read(file_entry(SHA256), len(DATA)) == (DATA if writable else DATA[::-1])


def test_no_change_to_a_record_goes_unnoticed(connect, warnings, tmp_path):
    connect(tmp_path).put(KEY, RESULT, {})
    record = tmp_path / record_entry(KEY)
    good = record.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in [*flipped, good[:-1], b"", b"[]", b"null", b"[" * 100_000]:
        record.write_bytes(damaged)
        assert connect(tmp_path).get_result(KEY) is None
    assert len(warnings) == len(flipped) + 5


def test_a_record_under_another_key_is_damaged(connect, warnings, tmp_path):
    connect(tmp_path).put(KEY, RESULT, {})
    open_storage(str(tmp_path)).write(record_entry(OTHER_KEY), (tmp_path / record_entry(KEY)).read_bytes())
    assert connect(tmp_path).get_result(OTHER_KEY) is None
    assert "damaged" in warnings[0]


def test_a_result_whose_file_changed_is_not_stored(connect, files, warnings, tmp_path):
    (tmp_path / "weights").write_bytes(DATA[::-1])
    cache = connect(tmp_path / "cache")
    assert not cache.put(KEY, RESULT, files)
    assert open_storage(cache.location).listing("v1") == {}
    assert cache.writable and warnings == []


def test_writers_and_readers_at_once_meet_only_whole_entries(connect, location, files, warnings, tmp_path):
    def work(number):
        cache = connect(location)
        cache.get_file(SHA256, tmp_path / f"early{number}")
        return cache.put(KEY, RESULT, files) and cache.get_file(SHA256, tmp_path / str(number)), cache.get_result(KEY)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(True, RESULT)] * 4
    assert len(open_storage(location).listing("v1")) == 2
    assert warnings == []


def test_an_unwritable_folder_is_one_warning(connect, files, warnings, tmp_path):
    cache = connect(tmp_path / "weights/cache")
    assert not any(cache.put(key, RESULT, files) for key in (KEY, OTHER_KEY))
    assert len(warnings) == 1 and "cannot be written" in warnings[0]


def test_a_missing_folder_is_a_warning_to_one_who_cannot_make_it(connect, warnings, tmp_path):
    cache = connect(tmp_path / "unmounted", writable=False)
    assert [cache.get_result(KEY), cache.get_result(OTHER_KEY)] == [None, None]
    assert len(warnings) == 1 and "no such folder" in warnings[0]


def test_credentials_that_may_not_write_still_read(connect, files, warnings, s3, monkeypatch):
    connect(s3.url).put(KEY, RESULT, files)
    use_endpoint(monkeypatch, s3.endpoint, READER)
    cache = connect(s3.url)
    assert not any(cache.put(OTHER_KEY, RESULT, files) for _ in range(2))
    assert cache.get_result(KEY) == RESULT
    assert len(warnings) == 1 and "cannot be written" in warnings[0]


def test_keys_in_the_url_are_used_and_never_shown(connect, warnings, s3, monkeypatch):
    use_endpoint(monkeypatch, s3.endpoint, READER)
    right, wrong = (connect(f"s3://{WRITER[0]}:{secret}@{s3.path}") for secret in (WRITER[1], "hunter2"))
    assert right.put(KEY, RESULT, {})
    assert wrong.get_result(KEY) is None
    assert right.identity == wrong.identity
    assert len(warnings) == 1 and s3.url in warnings[0] and "hunter2" not in warnings[0]
