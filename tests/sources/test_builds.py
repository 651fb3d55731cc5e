"""Every kind of source through the real doit, with downloads from the loopback server."""

import json
import signal
import sys

import onnx
import pytest

from tests.helpers import sha256, wait_until
from tests.models import dense_model
from tests.onnx_io.model_files import save_external
from tests.server import Reply, dead_address, redirect
from tests.sources.payloads import OTHER, PAGE, POINTER, SECRET, pack, with_secrets

EXPORTER = """
import sys, onnx
onnx.save(onnx.load("local/m.onnx"), sys.argv[1], save_as_external_data=len(sys.argv) > 2, location="w")
"""


def model(seed):
    """Each case has its own bytes, since a build takes a file that it holds already in the place of a download."""
    return dense_model(seed).SerializeToString()


def model_and_weights(seed, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return save_external(dense_model(seed), folder, lambda index: "w.bin").read_bytes(), (folder / "w.bin").read_bytes()


def declare(zoo, sources):
    lines = []
    for name, source in sources.items():
        lines += [f"[models.{name}]", "verify = false"]
        for key, value in source.items():
            entries = {f"{key}.{json.dumps(k)}": v for k, v in value.items()} if key == "data" else {key: value}
            lines += [f"source.{inner} = {json.dumps(item)}" for inner, item in entries.items()]
    zoo.manifest("\n".join(lines))


def shipped(zoo, name):
    return (zoo.root / "dist" / name / "onnx/model.onnx").read_bytes()


def assert_failures(run, causes):
    assert sorted(run.with_status("failed")) == sorted(f"fetch:{name}" for name in causes)
    for name, cause in causes.items():
        assert cause in run.tasks[f"fetch:{name}"]["reason"]
        assert f'model "{name}", source' in run.stderr


@pytest.mark.slow
def test_every_kind_of_source_gives_its_model_and_is_not_fetched_twice(zoo, server, tmp_path):
    graph, weights = model_and_weights(4, tmp_path / "4")
    hub_graph, hub_weights = model_and_weights(5, tmp_path / "5")
    packed_graph, packed_weights = model_and_weights(3, tmp_path / "3")
    zipped = pack("zip", {"a/m.onnx": model(2), "a/other.onnx": OTHER})
    tarred = pack("gz", {"a/m.onnx": packed_graph, "a/w.bin": packed_weights})
    server.serve("/d/w.bin", weights)
    server.serve("/o/r/resolve/v1/onnx/m.onnx", Reply(hub_graph, auth="Bearer hf_x"))
    server.serve("/o/r/resolve/v1/onnx/w.bin", Reply(hub_weights, auth="Bearer hf_x"))
    model_and_weights(6, zoo.root / "local")
    text = zoo.write("m.onnxtxt", onnx.printer.to_text(dense_model(7)).encode("utf-16"))
    zoo.write("export.py", EXPORTER)
    mirrors = [server.serve("/wrong", OTHER), server.serve("/1", model(1)), server.serve("/unused", model(1))]
    hub = {"hf": "o/r", "file": "onnx/m.onnx", "revision": "v1"}
    cases = {
        "url": ({"url": server.serve("/0", model(0)), "sha256": sha256(model(0))}, model(0)),
        "mirrors": ({"url": f"{server.address}/gone", "sha256": sha256(model(1)), "mirrors": mirrors}, model(1)),
        "zip": ({"url": server.serve("/2.zip", zipped), "sha256": sha256(zipped), "member": "a/m.onnx"}, model(2)),
        "tar": ({"url": server.serve("/3.tgz", tarred), "sha256": sha256(tarred)}, model(3)),
        "data": (
            {"url": server.serve("/d/m", graph), "sha256": sha256(graph), "data": {"w.bin": sha256(weights)}},
            model(4),
        ),
        "hub": (hub | {"sha256": sha256(hub_graph), "data": {"w.bin": sha256(hub_weights)}}, model(5)),
        "path": ({"path": "local/m.onnx"}, model(6)),
        "text": ({"path": "m.onnxtxt"}, onnx.parser.parse_model(text.read_text("utf-16")).SerializeToString()),
        "command": ({"command": ["python", "export.py", "{output}", "external"], "deps": ["local"]}, model(6)),
    }
    declare(zoo, {name: source for name, (source, _) in cases.items()})

    run = zoo.doit("fetch", env={"HF_ENDPOINT": server.address, "HF_TOKEN": "hf_x"})
    assert (run.stderr, len(run.with_status("ran"))) == ("", len(cases))  # no progress bar off a terminal
    asked = [request.path for request in server.requests]
    assert [path for path in asked if path in ("/gone", "/wrong", "/1", "/unused")] == ["/gone", "/wrong", "/1"]

    zoo.doit(env={"ZOOMAKE_OFFLINE": "1"})
    assert {name: shipped(zoo, name) for name in cases} == {name: expected for name, (_, expected) in cases.items()}
    assert len(server.requests) == len(asked) == len(set(asked))


@pytest.mark.slow
def test_a_troubled_download_still_arrives(zoo, server):
    replies = {
        "retried": [Reply(status=503), Reply(status=429), model(0)],
        "resumed": [Reply(model(1), cut=3000), model(1)],
        "restarted": [Reply(model(2), cut=3000), Reply(model(2), ranges=False)],
        "stalled": [Reply(model(3), stall=3000), model(3)],
        "encoded": [Reply(model(4), gzip=True)],
        "unmeasured": [Reply(model(5), cut=3000, framing="close"), Reply(model(5), framing="close")],
    }
    urls = {name: server.serve(f"/{name}", *turns) for name, turns in replies.items()}
    declare(zoo, {name: {"url": url, "sha256": sha256(model(seed))} for seed, (name, url) in enumerate(urls.items())})
    zoo.doit(env={"ZOOMAKE_DOWNLOAD_TIMEOUT": "0.5"})
    assert [shipped(zoo, name) for name in replies] == [model(seed) for seed in range(len(replies))]
    assert server.ranges_asked("/resumed") == server.ranges_asked("/restarted") == [None, "bytes=3000-"]


@pytest.mark.slow
def test_a_killed_download_goes_on_where_it_stopped(zoo, server):
    url = server.serve("/m.onnx", Reply(model(0), stall=3000), model(0))
    declare(zoo, {"m": {"url": url, "sha256": sha256(model(0))}})
    process = zoo.start()
    wait_until(lambda: [part.stat().st_size for part in zoo.root.glob("build/m/.*.part")] == [3000], process)
    process.kill()
    assert zoo.finish(process, check=False).returncode == -signal.SIGKILL
    zoo.doit()
    assert (shipped(zoo, "m"), server.ranges_asked("/m.onnx")) == (model(0), [None, "bytes=3000-"])


@pytest.mark.slow
def test_a_bad_download_is_named_and_stops_only_its_model(zoo, server, tmp_path):
    def served(name, body, **more):
        return {"url": server.serve(f"/{name}", body), "sha256": sha256(body), **more}

    def instead(name, reply):
        return {"url": server.serve(f"/{name}", reply), "sha256": sha256(name.encode())}

    (tmp_path / "inner").mkdir()
    escaping = save_external(dense_model(), tmp_path / "inner", lambda index: "../private").read_bytes()
    cases = {
        "unpinned": ({"url": server.serve("/1", model(1))}, f'sha256 = "{sha256(model(1))}"'),
        "wrong": (instead("wrong", model(2)), f'its sha256 is "{sha256(model(2))}"'),
        "pointer": (instead("pointer", POINTER), "Git LFS pointer"),
        "page": (instead("page", PAGE), "HTML page"),
        "pinned_page": (served("pinned_page", PAGE + b" "), "HTML page"),
        "absent": (instead("absent", Reply(status=404)), "HTTP 404"),
        "silent": (instead("silent", Reply(stall=-1)), "timed out"),
        "endless": (instead("endless", Reply(OTHER, endless=True)), "download limit of 1.0 MB"),
        "bomb": (served("bomb", pack("zip", {"m.onnx": bytes(3 << 20)})), "unpack limit of 2.0 MB"),
        "member": (served("member", pack("tar", {"../../m.onnx": model(3)})), "outside the archive's folder"),
        "link": (served("link", pack("tar", {"m.onnx": str(tmp_path / "private")})), "is a link"),
        "misspelt": (served("misspelt", pack("zip", {"net.onnx": b""}), member="nte.onnx"), 'mean "net.onnx"'),
        "location": (served("location", escaping), "outside its folder"),
        "unlisted": (served("unlisted", model_and_weights(4, tmp_path)[0]), 'add data = { "w.bin" = "" }'),
    }
    declare(zoo, {name: source for name, (source, _) in cases.items()} | {"good": served("good", model(0))})
    limits = {"ZOOMAKE_MAX_DOWNLOAD_BYTES": "1M", "ZOOMAKE_MAX_UNPACK_BYTES": "2M"}
    run = zoo.fails("--continue", env=limits | {"ZOOMAKE_DOWNLOAD_TIMEOUT": "1", "ZOOMAKE_DOWNLOAD_RETRIES": "0"})
    assert_failures(run, {name: cause for name, (_, cause) in cases.items()})
    assert [row["model"] for row in zoo.json("dist/index.json")["artifacts"]] == ["good"]
    assert not (zoo.root / "m.onnx").exists()


@pytest.mark.slow
def test_a_printed_hash_can_be_pasted_and_needs_no_second_download(zoo, server):
    source = {"url": server.serve("/m.onnx", model(0))}
    declare(zoo, {"m": source})
    assert_failures(zoo.fails(env={"ZOOMAKE_OFFLINE": "1"}), {"m": "ZOOMAKE_OFFLINE forbids the network"})
    assert server.requests == []
    printed = zoo.fails().stderr.rpartition("sha256 = ")[2]
    declare(zoo, {"m": source | {"sha256": json.loads(printed)}})
    zoo.doit()
    assert (shipped(zoo, "m"), len(server.requests)) == (model(0), 1)


@pytest.mark.slow
def test_a_failed_exporter_is_explained(zoo):
    def running(code):
        return {"command": [sys.executable, "-c", code, "{output}"]}

    cases = {
        "fails": (running("print('no GPU found'); exit(3)"), "no GPU found"),
        "idle": (running("pass"), "wrote no model"),
        "foreign": (running("import sys; open(sys.argv[1], 'w')"), "output is not an ONNX model: it is empty"),
        "unsplit": ({"command": ["python export.py {output}"]}, "each argument as its own entry"),
    }
    declare(zoo, {name: source for name, (source, _) in cases.items()})
    assert_failures(zoo.fails("--continue"), {name: cause for name, (_, cause) in cases.items()})


@pytest.mark.slow
def test_secrets_reach_no_log_no_file_and_no_other_host(zoo, server, other):
    server.serve("/o/r/resolve/main/m.onnx", Reply(b"", 302, {"Location": other.serve("/cdn/0", model(0))}))
    moved = server.serve("/moved", redirect(other.serve("/cdn/2", model(2)), **{"Set-Cookie": f"id={SECRET}"}))
    with dead_address() as dead:
        sources = {
            "hub": {"hf": "o/r", "file": "m.onnx"},
            "direct": {"url": with_secrets(server.serve("/1", model(1)))},
            "moved": {"url": with_secrets(moved)},
            "mirrored": {"url": with_secrets(f"{dead}/3"), "mirrors": [other.serve("/3", model(3))]},
            "refused": {"url": with_secrets(server.serve("/4", Reply(SECRET.encode(), 403)))},
            "wrong": {"url": with_secrets(server.serve("/5", OTHER)), "mirrors": [with_secrets(f"{dead}/5")]},
            "gated": {"hf": "o/gated", "file": "m.onnx"},
        }
        declare(zoo, {name: s | {"sha256": sha256(model(seed))} for seed, (name, s) in enumerate(sources.items())})
        run = zoo.fails("--continue", "-v", "2", env={"HF_ENDPOINT": server.address, "HF_TOKEN": f"hf_{SECRET}"})
    assert_failures(run, {"refused": "HTTP 403", "wrong": "wrong hash", "gated": "HTTP 404"})
    assert server.seen("/o/r/resolve/main/m.onnx")[0].headers["Authorization"] == f"Bearer hf_{SECRET}"
    assert len(other.requests) == 3
    assert not [request for request in other.requests if "Authorization" in request.headers]
    assert SECRET not in run.output + repr(other.requests)
    written = [path for path in zoo.root.rglob("*") if path.is_file() and path.name != "models.toml"]
    assert zoo.root / "dist/direct/onnx/artifact.json" in written
    assert not [path for path in written if SECRET.encode() in path.read_bytes() or SECRET in str(path)]
