"""A converter runs in a job of its own, and need not give the same bytes twice."""

import os
import shutil

import pytest

from tests.backends.my_chip import EXAMPLE, with_my_chip
from tests.cli.commands import reported
from tests.helpers import sha256
from tests.zoo import Zoo

STAMPING = f"""{EXAMPLE}\
    import os
    (folder / "stamp").write_bytes(os.urandom(16))
    (folder / "stamp").chmod(0o755)
    with open("conversions.log", "a") as log:
        log.write("x")
"""
FOLDER = "dist/depth/my_chip"


def conversions(zoo):
    log = zoo.root / "conversions.log"
    return len(log.read_text()) if log.exists() else 0


@pytest.mark.slow
def test_the_checked_files_ship_and_come_back_with_no_second_conversion(zoo):
    first = with_my_chip(zoo, STAMPING).doit()
    assert list(first.tasks) == ["fetch:depth", "convert:depth:my_chip", "check:depth:my_chip", "build:depth:my_chip"]
    sums = zoo.sums()
    shutil.rmtree(zoo.root / "dist")
    zoo.doit()
    assert (zoo.sums(), conversions(zoo)) == (sums, 1)
    assert os.access(zoo.root / FOLDER / "stamp", os.X_OK)
    assert zoo.json(f"{FOLDER}/artifact.json")["executable"] == ["stamp"]


@pytest.mark.slow
def test_other_checks_need_no_second_conversion(zoo):
    with_my_chip(zoo, STAMPING).doit()
    zoo.edit("models.toml", "[models.depth]", "[models.depth]\nverify = { rtol = 0.01 }")
    assert "check:depth:my_chip" in zoo.doit().with_status("ran") and conversions(zoo) == 1


@pytest.mark.slow
@pytest.mark.parametrize("verify", ["", "verify = false"])
def test_other_bytes_are_checked_and_shipped_anew(zoo, verify):
    with_my_chip(zoo, STAMPING).edit("models.toml", "[models.depth]", f"[models.depth]\n{verify}")
    zoo.doit()
    before = (zoo.root / FOLDER / "stamp").read_bytes()
    zoo.doit("-a", "convert:depth:my_chip")
    assert zoo.doit().with_status("ran") == ["check:depth:my_chip", "build:depth:my_chip"]
    after = (zoo.root / FOLDER / "stamp").read_bytes()
    assert after != before and (zoo.root / f"build/depth/{sha256(after)}.blob").exists()
    assert list(reported(zoo, "gc")["removed"]) == [f"build/depth/{sha256(before)}.blob"]
    assert zoo.doit().did_nothing


@pytest.mark.slow
def test_another_checkout_gets_the_files_from_the_shared_cache(tmp_path):
    cache = {"ZOOMAKE_CACHE": str(tmp_path / "cache")}
    first, second = (with_my_chip(Zoo(tmp_path / name), STAMPING) for name in ("first", "second"))
    first.doit(env=cache)
    assert second.doit(env=cache).with_status("ran") == []
    assert (second.sums(), conversions(second)) == (first.sums(), 0)
    assert os.access(second.root / FOLDER / "stamp", os.X_OK)


@pytest.mark.slow
def test_a_broken_rule_is_cured_before_any_conversion_is_kept(zoo):
    with_my_chip(zoo, STAMPING.replace("(11, 17)", "(19, 21)"))
    run = zoo.fails()
    assert run.with_status("failed") == ["convert:depth:my_chip"] and 'fix: add { use = "set_opset"' in run.output
    [failure] = zoo.json("dist/index.json")["failures"]
    assert (failure["kind"], failure["jobs_passed"]) == ("convert", 1)
