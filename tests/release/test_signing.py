"""`publish --sign` and `pull --key`, against a writer to the release who lacks the key."""

import json
import shutil
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from pipeline.errors import BuildError
from pipeline.release.publish import publish
from pipeline.release.pull import pull
from tests.helpers import sha256
from tests.keys import verify_with_model_signing, write_keys
from tests.small_zoos import BREAK_SECOND, checkout, contents, write_pair
from tests.zoo import Zoo


@pytest.fixture(scope="module")
def zoos(tmp_path_factory):
    monday = write_pair(Zoo(tmp_path_factory.mktemp("signing") / "monday"))
    monday.write("tok/vo cab é.txt", "a")
    monday.write("tok-b.txt", "b")
    monday.edit("models.toml", "[models.first]", '[models.first]\nfiles = { tok = "tok", "tok-b.txt" = "tok-b.txt" }')
    tuesday, broken = checkout(monday, "tuesday"), checkout(monday, "broken")
    tuesday.edit("models.toml", '"out"', '"logits"')
    broken.edit(*BREAK_SECOND)
    for zoo in (monday, tuesday, broken):
        zoo.doit("--continue", check=zoo is not broken)
    return SimpleNamespace(monday=monday, tuesday=tuesday, broken=broken)


class Site:
    """A release, its keys, and the folder that is served from it."""

    def __init__(self, home):
        self.release, self.served = home / "release", home / "served"
        self.private, self.public = write_keys(home / "key")
        self.warnings = []

    def publish(self, zoo, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(zoo.root)
            return publish(str(self.release), self.warnings.append, **{"key_file": str(self.private)} | options)

    def pull(self, artifact="first:onnx", **options):
        return pull(str(self.release), artifact, str(self.served), **options)

    def refuses(self, why, artifact="first:onnx", **options):
        before = contents(self.served)
        with pytest.raises(BuildError, match=why):
            self.pull(artifact, **options)
        assert contents(self.served) == before

    @property
    def index(self):
        return json.loads((self.release / "index.json").read_bytes())

    def rewrite(self, change):
        index = self.index
        change(index)
        (self.release / "index.json").write_text(json.dumps(index))


@pytest.fixture
def site(zoos, tmp_path):
    site = Site(tmp_path)
    site.publish(zoos.monday)
    return site


@pytest.mark.slow
def test_the_formats_own_verifier_accepts_a_release_and_a_pulled_folder(site):
    site.pull(key_file=str(site.public))
    for folder in (site.served, *(site.release / entry["path"] for entry in site.index["artifacts"])):
        verify_with_model_signing(folder, site.public)
    (site.served / "tok-b.txt").write_text("c")
    with pytest.raises(ValueError, match="Hash mismatch"):
        verify_with_model_signing(site.served, site.public)


def test_the_commands(zoos, site):
    assert "signed with" in zoos.tuesday.zoomake("publish", site.release, "--sign", site.private).stdout
    assert (
        "signed with"
        in zoos.monday.zoomake("pull", site.release, "first:onnx", site.served, "--key", site.public).stdout
    )
    assert contents(zoos.tuesday.root / "dist/first/onnx").items() < contents(site.served).items()
    refused = zoos.monday.zoomake("publish", site.release, "--sign", "absent.pem", check=False)
    assert refused.returncode and "absent.pem" in refused.stderr


def test_publishing_the_same_again_changes_no_byte(zoos, site):
    before = contents(site.release)
    site.publish(zoos.monday)
    assert contents(site.release) == before and site.warnings == []


@pytest.mark.parametrize("file", ["model.onnx", "checks.json", "model.sig", "tok-b.txt"])
def test_a_changed_file_is_refused(site, file):
    path = site.release / site.index["artifacts"][0]["path"] / file
    path.write_bytes(path.read_bytes()[:-1] + b" ")
    site.refuses("is damaged", key_file=str(site.public))


def swap_entries(index):
    first, second = index["artifacts"]
    first["model"], second["model"] = second["model"], first["model"]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (swap_entries, "changed after it was signed"),
        (lambda index: index["artifacts"][0]["files"].update({"model.onnx": sha256(b"")}), "changed after"),
        (lambda index: index["artifacts"][0].update(executable=["model.onnx"]), "changed after"),
        (lambda index: index["signature"].update(serial=2**60), "changed after"),
        (lambda index: index["signature"].update(value="é"), "changed after"),
        (lambda index: index.pop("signature"), "not signed"),
        (lambda index: index.update(signature=[]), "not signed"),
    ],
)
def test_a_changed_index_is_refused(site, change, why):
    site.rewrite(change)
    site.refuses(why, key_file=str(site.public))


def test_the_layout_of_the_index_does_not_matter(site):
    site.rewrite(lambda index: None)
    assert site.pull(key_file=str(site.public)).signed_by == site.index["signature"]["key"]


def test_a_folder_remembers_its_key(zoos, site, tmp_path):
    site.pull(key_file=str(site.public))
    other_private, other_public = write_keys(tmp_path / "other")
    site.publish(zoos.tuesday, key_file=str(other_private))
    assert "signed with another key" in site.warnings.pop()
    site.refuses("signed with another key")
    site.refuses("pulled with another key", key_file=str(other_public))
    assert site.pull(key_file=str(other_public), forget_key=True).changed
    assert site.pull().signed_by == site.index["signature"]["key"]


def test_a_signature_is_dropped_only_on_request(zoos, site):
    site.pull(key_file=str(site.public))
    before = contents(site.release)
    with pytest.raises(BuildError, match="the release is signed"):
        site.publish(zoos.tuesday, key_file=None)
    assert contents(site.release) == before
    site.publish(zoos.monday, key_file=None, unsigned=True)
    site.refuses("not signed")
    site.pull(forget_key=True)
    assert contents(site.served) == contents(zoos.monday.root / "dist/first/onnx")


@pytest.mark.parametrize("artifact", ["first:onnx", "second:onnx"])  # the second is the same on both days
def test_an_older_release_is_refused(zoos, site, artifact):
    monday = (site.release / "index.json").read_bytes()
    site.pull(artifact, key_file=str(site.public))
    site.publish(zoos.tuesday)
    assert site.pull(artifact).changed == (artifact == "first:onnx")
    (site.release / "index.json").write_bytes(monday)
    site.refuses("older", artifact)
    site.pull(artifact, allow_older=True)
    assert contents(zoos.monday.root / "dist" / artifact.replace(":", "/")).items() < contents(site.served).items()


def test_a_release_that_was_wiped_and_published_anew_is_not_older(zoos, site):
    site.publish(zoos.tuesday)
    site.pull(key_file=str(site.public))
    shutil.rmtree(site.release)
    site.publish(zoos.monday)
    assert site.pull().changed


@pytest.mark.parametrize("forged", [False, True])
def test_the_key_vouches_for_a_kept_artifact_only_if_it_did_before(zoos, site, forged):
    if forged:
        site.rewrite(swap_entries)
    assert site.publish(zoos.broken).kept == ["second/onnx"]
    if forged:
        site.refuses("did not sign", "second:onnx", key_file=str(site.public), allow_stale=True)
    else:
        assert site.pull("second:onnx", key_file=str(site.public), allow_stale=True).signed_by


def test_a_damaged_record_of_the_key_is_no_way_around_it(site):
    site.pull(key_file=str(site.public))
    (site.served / ".zoomake-key.json").write_text("{")
    site.refuses("record of its key is damaged")


def test_the_users_own_signature_is_kept(zoos, site):
    site.served.mkdir()
    (site.served / "model.sig").write_text("mine")
    site.pull()
    assert (site.served / "model.sig.bak").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_keys_as_windows_saves_them(zoos, site, encoding):
    for path in (site.private, site.public):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    site.publish(zoos.tuesday)
    assert site.pull(key_file=str(site.public)).signed_by and site.warnings == []


def test_an_encrypted_key(zoos, site, tmp_path, monkeypatch):
    private, public = write_keys(tmp_path / "locked", password=b"open sesame")
    with pytest.raises(BuildError, match="encrypted"):
        site.publish(zoos.monday, key_file=str(private))
    monkeypatch.setenv("ZOOMAKE_KEY_PASSWORD", "open sesame")
    site.publish(zoos.monday, key_file=str(private))
    assert site.pull(key_file=str(public)).signed_by


def test_wrong_keys_are_explained_and_never_quoted(zoos, site, tmp_path):
    wrong = {
        str(site.public): "no private key",
        str(write_keys(tmp_path / "ed", ed25519.Ed25519PrivateKey.generate())[0]): "no P-256 key",
        str(write_keys(tmp_path / "long", ec.generate_private_key(ec.SECP384R1()))[0]): "no P-256 key",
        site.private.read_text(): "name of its file",
        "": "name of its file",
    }
    for key_file, why in wrong.items():
        with pytest.raises(BuildError, match=why) as refusal:
            site.publish(zoos.monday, key_file=key_file)
        assert "BEGIN" not in refusal.value.summary
    site.refuses("no public key", key_file=str(site.private))
    site.refuses("name of its file", key_file="")  # as from a variable that is not set
