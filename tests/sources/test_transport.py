"""Credentials, proxies and certificates."""

import base64
import logging
import shutil
import ssl
import subprocess
import traceback

import pytest

from pipeline.errors import BuildError
from pipeline.sources.download import download
from tests.helpers import sha256
from tests.server import Reply, Server, dead_address, redirect
from tests.sources.payloads import DATA, OTHER, SECRET, with_secrets


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


def test_user_info_and_the_query_reach_their_own_server(server, tmp_path):
    server.serve("/m", redirect("/n"))
    server.serve("/n", Reply(DATA, auth=basic("mé:p@ss/")))
    download([server.address.replace("://", "://m%C3%A9:p%40ss%2F@") + "/m?key=a%2Fb"], tmp_path, sha256(DATA))
    assert [request.target for request in server.requests] == ["/m?key=a%2Fb", "/n"]


@pytest.mark.parametrize("token", ["", SECRET])
@pytest.mark.parametrize("elsewhere", ["port", "host"])
def test_no_credential_follows_a_redirect_to_another_origin(server, other, tmp_path, elsewhere, token):
    landing = other if elsewhere == "port" else server
    target = landing.serve("/cdn", DATA).replace("127.0.0.1", "127.0.0.1" if elsewhere == "port" else "localhost")
    url = server.serve("/m", redirect(target, **{"Set-Cookie": f"session={SECRET}"}))
    download([url if token else with_secrets(url)], tmp_path, sha256(DATA), token=token)
    assert server.requests[0].headers["Authorization"] == (f"Bearer {token}" if token else basic(f"me:{SECRET}"))
    [landed] = landing.seen("/cdn")
    assert "Authorization" not in landed.headers
    assert SECRET not in repr(landed)


def test_no_credential_reaches_a_mirror(server, other, tmp_path):
    download([with_secrets(f"{server.address}/gone"), other.serve("/m", DATA)], tmp_path, sha256(DATA), token=SECRET)
    assert "Authorization" not in other.requests[0].headers
    assert SECRET not in repr(other.requests)


def test_no_failure_shows_a_secret(server, tmp_path, caplog, capfd, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("ZOOMAKE_DOWNLOAD_RETRIES", "0")
    with dead_address() as dead:
        replies = [
            Reply(SECRET.encode(), 403),
            Reply(status=500),
            Reply(OTHER),
            Reply(DATA, cut=9),
            Reply(OTHER, headers={"Broken Header\r\nNo colon\r\nX": 1}),
            redirect(with_secrets(f"{dead}/{SECRET}")),
            redirect(with_secrets(f"{server.address}/{SECRET}")),
            redirect(with_secrets("ftp://127.0.0.1/m")),
            redirect(f"http://127.0.0.1:{SECRET}/"),
        ]
        urls = [server.serve(f"/{index}", reply) for index, reply in enumerate(replies)]
        urls += [f"{dead}/m", f"{server.address}/tls".replace("http:", "https:"), "http://127.0.0.1:99999/m"]
        with pytest.raises(BuildError) as caught:
            download([*map(with_secrets, urls), f"http://me:a/{SECRET}@127.0.0.1/m"], tmp_path, sha256(DATA))
    assert len(caught.value.details) == len(urls) + 2
    assert SECRET not in "".join([*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()])


def test_the_proxy_variables_are_honoured(server, other, tmp_path, monkeypatch):
    url = server.serve("/m", DATA)
    other.serve("/m", DATA)
    monkeypatch.setenv("HTTP_PROXY", other.address)
    download([url], tmp_path, sha256(DATA))
    assert ([request.target for request in other.requests], server.requests) == ([url], [])
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    download([url], tmp_path, sha256(DATA))
    assert (len(other.requests), len(server.requests)) == (1, 1)


def test_a_dead_proxy_is_named_without_its_password(server, tmp_path, monkeypatch):
    with dead_address() as dead, pytest.raises(BuildError, match="through the proxy") as caught:
        monkeypatch.setenv("HTTP_PROXY", dead.replace("://", f"://me:{SECRET}@"))
        download([server.serve("/m", DATA)], tmp_path, sha256(DATA))
    assert SECRET not in str(caught.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_a_certificate_is_checked_against_the_named_authority(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext"
    command = ["openssl", *options.split(), "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    variables = ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"]
    for variable in variables:
        monkeypatch.delenv(variable, raising=False)
    with Server(tls) as server:
        url = server.serve("/m", DATA)
        with pytest.raises(BuildError, match=r"TLS certificate is refused: self.signed"):
            download([url], tmp_path, sha256(DATA))
        for variable in variables:
            monkeypatch.setenv(variable, str(certificate))
            assert (tmp_path / f"{download([url], tmp_path, sha256(DATA))}.blob").read_bytes() == DATA
            monkeypatch.setenv(variable, str(tmp_path / "missing.pem"))
            with pytest.raises(BuildError, match=r"missing\.pem do not exist"):
                download([url], tmp_path, sha256(DATA))
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        monkeypatch.setenv("ZOOMAKE_DOWNLOAD_TIMEOUT", "0.3")
        monkeypatch.setenv("ZOOMAKE_DOWNLOAD_RETRIES", "0")
        with pytest.raises(BuildError, match="timed out"):
            download([server.serve("/slow", Reply(trickle="body"))], tmp_path, sha256(DATA))
