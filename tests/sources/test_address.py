import subprocess
import sys

import pytest

from pipeline.sources.address import beside, file_name, public_url
from pipeline.sources.hub import HubSource


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://a.test/m.onnx", "https://a.test/m.onnx"),
        ("https://me:secret@a.test:8443/m.onnx?sig=secret#secret", "https://a.test:8443/m.onnx"),
        ("https://secret@a.test/m.onnx", "https://a.test/m.onnx"),
        ("https://me:sec@ret@a.test/m.onnx", "https://a.test/m.onnx"),
        ("https://me:sec/ret@a.test/m.onnx?x=1", "https://a.test/m.onnx"),
        ("https://me:sec#ret@a.test/m.onnx", "https://a.test/m.onnx"),
        ("https://me:sec?ret@a.test/m.onnx", "https://a.test/m.onnx"),
        ("https://me:/secret@a.test/m.onnx", "https://a.test/m.onnx"),
        ("https://a.test/repo@v1/m.onnx?by=me@secret", "https://a.test/repo@v1/m.onnx"),
        ("https://a.test:port/m.onnx?by=me@secret", "https://a.test:port/m.onnx"),
        ("https://a.test?secret", "https://a.test"),
        ("http://me:secret@[::1]:80/m.onnx", "http://[::1]:80/m.onnx"),
        ("http://[::1/m.onnx?secret", "http://[::1/m.onnx"),
        ("me:secret@a.test/m.onnx", "a.test/m.onnx"),
    ],
)
def test_a_public_address_has_no_secret(url, public):
    assert public_url(url) == public


def test_a_hub_address_quotes_its_parts_and_honours_the_endpoint(monkeypatch):
    source, path = HubSource("org/repo", "a b/m#.onnx", "refs/pr/1"), "org/repo/resolve/refs%2Fpr%2F1/a%20b/m%23.onnx"
    assert source.model_addresses() == [f"https://huggingface.co/{path}"]
    monkeypatch.setenv("HF_ENDPOINT", " http://hub.test/prefix/ ")
    assert source.model_addresses() == [f"http://hub.test/prefix/{path}"]


def test_a_neighbour_keeps_the_credentials_and_the_query():
    assert beside("https://u:p@a.test/d/m.onnx?k=a/b#f", "w/x y") == "https://u:p@a.test/d/w/x%20y?k=a/b"
    assert beside("https://a.test?id=1", "w") == "https://a.test/w?id=1"


def test_a_file_name_is_decoded_and_public():
    assert file_name("https://u:p@a.test/d/my%20model.onnx?k=a/b") == "my model.onnx"


def test_requests_is_not_imported_until_something_is_downloaded():
    code = "import sys, pipeline.sources.address, pipeline.sources.remote; sys.exit('requests' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
