import gzip
import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import BuildError
from pipeline.sources import archive
from pipeline.sources.url import UrlSource
from tests.helpers import sha256
from tests.sources.payloads import DATA, OTHER, PAGE, obtain, pack

KINDS = ["zip", "tar", "gz", "bz2", "xz"]
each_family = pytest.mark.parametrize("kind", ["zip", "tar", "gz"])


def unpack(folder, packed, member=""):
    (folder / f"{sha256(packed)}.blob").write_bytes(packed)
    return obtain(UrlSource("http://127.0.0.1/zoo.bin", sha256(packed), member=member), folder, {sha256(packed)})


@pytest.mark.parametrize("kind", KINDS)
def test_the_only_model_comes_with_its_weights_and_samples(tmp_path, kind):
    members = {f"./m/test_data_set_{n}/input_{k}.pb": f"{n}.{k}".encode() for n in (10, 2) for k in (10, 0, 9)}
    members |= {"m/w/0": OTHER, "./m/net.onnx": DATA, "__MACOSX/m/._net.onnx": b"x", "m/unused": b"unused"}
    members |= {"m/test_data_set_2/output_0.pb": b"out", "n/test_data_set_0/input_0.pb": b"far", "link": "m"}
    got = unpack(tmp_path, pack(kind, members))
    assert (got.name, got.model.read_bytes(), got.data_blob("w/0").read_bytes()) == ("net.onnx", DATA, OTHER)
    samples = [[path.read_text() for path in inputs] for inputs in got.samples]
    assert samples == [["2.0", "2.9", "2.10"], ["10.0", "10.9", "10.10"]]
    assert [path.name for path in tmp_path.iterdir()] == [f"{sha256(p.read_bytes())}.blob" for p in tmp_path.iterdir()]
    assert len(os.listdir(tmp_path)) == 9
    with pytest.raises(BuildError, match=r'zoo\.bin has no "m/w/1"'):
        got.data_blob("w/1")


@each_family
def test_a_member_is_chosen_by_name(tmp_path, kind):
    packed = pack(kind, {"a/small.onnx": DATA, "a/large.onnx": OTHER})
    assert unpack(tmp_path, packed, ".\\a\\large.onnx").model.read_bytes() == OTHER
    with pytest.raises(BuildError, match=r'(?s)holds 2 models.*"a/large.onnx".*"a/small.onnx".*member = '):
        unpack(tmp_path, packed)
    with pytest.raises(BuildError, match=r'did you mean "a/small\.onnx"'):
        unpack(tmp_path, packed, "smal.onnx")


@pytest.mark.parametrize(
    ("packed", "member", "message"),
    [
        (pack("zip", {"readme": b"x"}), "", r'(?s)no \.onnx file.*"readme"'),
        (pack("zip", {}), "", r"no \.onnx file"),
        (pack("zip", {"net/data.pkl": b"x"}), "", "PyTorch checkpoint"),
        (gzip.compress(DATA), "", "cannot be read as a zip or tar archive"),
        (DATA, "m.onnx", "remove `member`"),
        (PAGE, "m.onnx", "HTML page"),
    ],
    ids=lambda value: "",
)
def test_a_download_with_no_model_inside_is_explained(tmp_path, packed, member, message):
    with pytest.raises(BuildError, match=message):
        unpack(tmp_path, packed, member)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_accents_that_were_packed_on_macos_are_found_as_they_are_typed(tmp_path, kind):
    stored = "re\u0301seau"
    if kind == "zip":  # UTF-8 that is not marked as such
        packed = pack(kind, {"re??seau.onnx": DATA, "re??seau.bin": OTHER}).replace(b"re??seau", stored.encode())
    else:
        packed = pack(kind, {f"{stored}.onnx": DATA, f"{stored}.bin": OTHER})
    got = unpack(tmp_path, packed, "réseau.onnx")
    assert (got.model.read_bytes(), got.data_blob(f"{stored}.bin").read_bytes()) == (DATA, OTHER)


def test_a_model_that_looks_like_a_tar_is_still_a_model(tmp_path):
    model = DATA[:257] + b"ustar\x0000" + DATA[:900]
    assert unpack(tmp_path, model).model.read_bytes() == model


@each_family
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("name", ["../m.onnx", "a/../../m.onnx", "{root}/m.onnx", "..\\m.onnx", "C:\\m.onnx"])
def test_a_member_cannot_leave_the_folder(tmp_path, kind, name, named):
    name = name.format(root=tmp_path)
    (tmp_path / "inside").mkdir()
    with pytest.raises(BuildError, match="outside the archive's folder"):
        unpack(tmp_path / "inside", pack(kind, {name: DATA}), name if named else "")
    assert len(list(tmp_path.rglob("*"))) == 2


@each_family
def test_links_are_not_followed(tmp_path, kind):
    (tmp_path / "private").write_bytes(OTHER)
    link = str(tmp_path / "private")
    packed = pack(kind, {"m.onnx": DATA, "link.onnx": link, "w": link, "test_data_set_0/input_0.pb": link})
    with pytest.raises(BuildError, match="is a link"):
        unpack(tmp_path, packed, "link.onnx")
    got = unpack(tmp_path, packed, "m.onnx")
    assert got.samples == ()
    with pytest.raises(BuildError, match="is a link"):
        got.data_blob("w")


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE])
def test_hard_links_and_special_files_are_refused(tmp_path, kind):
    entry = tarfile.TarInfo("m.onnx")
    entry.type, entry.linkname = kind, "../private"
    with pytest.raises(BuildError, match="is a link or a special file"):
        unpack(tmp_path, entry.tobuf() + bytes(1024))


@each_family
def test_the_unpack_limit_can_be_changed(tmp_path, monkeypatch, kind):
    packed = pack(kind, {"m.onnx": bytes(60_000), "w": bytes(60_000)})
    monkeypatch.setenv("ZOOMAKE_MAX_UNPACK_BYTES", "100000")
    with pytest.raises(BuildError, match=r"(?s)unpack limit.*ZOOMAKE_MAX_UNPACK_BYTES"):
        unpack(tmp_path, packed)
    assert len(os.listdir(tmp_path)) == 1
    monkeypatch.setenv("ZOOMAKE_MAX_UNPACK_BYTES", "1M")
    assert unpack(tmp_path, packed).model.stat().st_size == 60_000


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("kind", "message"), [(tarfile.REGTYPE, "limit of 1.0 GB"), (tarfile.XHDTYPE, "too large")])
def test_a_declared_size_is_refused_from_the_header_alone(tmp_path, compress, kind, message):
    entry = tarfile.TarInfo("m.onnx")
    entry.type, entry.size = kind, 1 << 50
    with pytest.raises(BuildError, match=message):
        unpack(tmp_path, compress(entry.tobuf(tarfile.GNU_FORMAT)))


def test_a_zip_that_understates_a_size_is_refused(tmp_path):
    size = 5_000_000
    packed = pack("zip", {"m.onnx": bytes(size)}).replace(size.to_bytes(4, "little"), (99).to_bytes(4, "little"))
    with pytest.raises(BuildError, match="cannot be read"):
        unpack(tmp_path, packed)


@each_family
def test_too_many_members_are_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archive, "MAX_MEMBERS", 3)
    with pytest.raises(BuildError, match="limit of 3 members"):
        unpack(tmp_path, pack(kind, {f"{index}.onnx": b"" for index in range(4)}))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_a_damaged_archive_gives_a_named_error_or_the_right_model(kind, place, flip):
    model = DATA[:200] * 3
    packed = bytearray(pack(kind, {"w": b"w", "m.onnx": model}))
    position = int(place * min(len(packed), 2600))
    packed[position] ^= flip
    with tempfile.TemporaryDirectory() as folder:
        try:
            got = unpack(Path(folder), bytes(packed if flip % 4 else packed[:position]), "m.onnx")
        except BuildError as error:
            assert "zoo.bin" in error.what
        else:
            assert got.model.read_bytes() == model or (kind == "tar" and flip % 4)  # tar has no checksum of content
