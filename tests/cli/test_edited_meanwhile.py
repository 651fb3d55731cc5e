"""Commands that work for long and then write `models.toml`, while someone else edits it."""

import numpy as np
import pytest
import tomli

from tests.cli.commands import refusal
from tests.cli.test_tune import PLAIN, X, chain
from tests.models import dense_model

OTHER = '\n# new\n[models.other]\nsource = { path = "m.onnx" }\n'
TEMPLATED = '[templates.t]\ntags = ["a"]\n[models.m]\nextends = "t"\nsource = { url = "URL" }\n'


def manifest_of(zoo):
    return (zoo.root / "models.toml").read_text()


@pytest.fixture
def edited_at_download(zoo, server, monkeypatch):
    """The address of a model. The request for it saves `after` as the manifest."""

    def address(before, after):
        url = server.serve("/m.onnx", dense_model().SerializeToString())

        class Requests(list):
            def append(self, request):
                super().append(request)
                zoo.manifest(after.replace("URL", url))

        zoo.manifest(before.replace("URL", url))
        monkeypatch.setattr(server, "requests", Requests())
        return url

    return address


@pytest.mark.parametrize(
    "after",
    [TEMPLATED.replace("URL", "URL?other"), TEMPLATED.replace('"a"', '"b"'), OTHER, TEMPLATED + "[half"],
    ids=["address", "template", "removed", "not TOML"],
)
@pytest.mark.slow
def test_pin_writes_no_hash_into_an_entry_that_changed(zoo, edited_at_download, after):
    url = edited_at_download(TEMPLATED, after)
    assert "edited meanwhile" in refusal(zoo, "pin", "m")
    assert manifest_of(zoo) == after.replace("URL", url)


def test_an_edit_elsewhere_is_kept(zoo, edited_at_download):
    edited_at_download(TEMPLATED, TEMPLATED + OTHER)
    zoo.zoomake("pin", "m")
    assert manifest_of(zoo).endswith(OTHER) and "sha256" in tomli.loads(manifest_of(zoo))["models"]["m"]["source"]


def test_add_does_not_take_a_name_that_was_given_meanwhile(zoo, edited_at_download):
    after = OTHER.replace("other", "M")
    assert "edited meanwhile" in refusal(zoo, "add", edited_at_download("", after))
    assert manifest_of(zoo) == after


@pytest.mark.slow
def test_tune_prints_its_list_if_the_step_has_moved(zoo):
    before = PLAIN.replace('"cosine"', '"edit.py:cosine"')
    after = before.replace('"quantize"', '"fold_constants", "quantize"')
    zoo.save("m.onnx", chain())
    np.savez(zoo.root / "x.npz", x=X)
    (zoo.root / "edit.py").write_text(f"""
import pathlib
import numpy as np

def cosine(results, source_results, labels):
    pathlib.Path("models.toml").write_text({after!r})
    a, b = (np.ravel([each["y"] for each in side]) for side in (results, source_results))
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
""")
    zoo.manifest(before)
    told = refusal(zoo, "tune", "m")
    assert "edited meanwhile" in told and 'keep_nodes = ["frail"]' in told
    assert manifest_of(zoo) == after
