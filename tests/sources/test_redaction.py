"""What is hidden, and what must not be. Every secret here is made up."""

import json
import os
from urllib.parse import quote

import pytest

from pipeline.cli.common.credentials import with_references
from pipeline.errors import BuildError
from pipeline.sources.command import run_command
from pipeline.sources.redaction import Redactor, public_arguments
from pipeline.sources.variables import fill_address

SECRET = "m4de/up+Value"


@pytest.mark.parametrize(
    "arguments",
    [
        ["--hf-token", SECRET],
        [f"--api_key={SECRET}"],
        ["env", f"DB_PASSWORD={SECRET}"],
        ["-u", f"bob:{SECRET}"],
        ["-H", f"Authorization: Bearer {SECRET}"],
        ["--header", f"X-Api-Key: {SECRET}"],
        ["sh", "-c", f"export.py --password {SECRET} out"],
        [f"https://bob:{quote(SECRET, safe='')}@example.invalid/w"],
        [f"--from=s3://bucket/w?sig={SECRET}"],
    ],
)
def test_a_secret_argument_is_hidden_in_the_record_and_wherever_it_is_printed(arguments):
    assert "m4de" not in " ".join(public_arguments(arguments))
    redactor = Redactor([arguments])
    for printed in (SECRET, quote(SECRET, safe=""), quote(SECRET)):
        assert redactor.public(f"refused: x{printed}.") == "refused: x***."


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "OPENAI_KEY", "HF_TOKEN_READ", "ANY"]
)
def test_a_variables_value_is_hidden_however_it_is_printed(monkeypatch, name):
    value = 'first "half" é\nsecond\\half'
    monkeypatch.setenv(name, value)
    redactor = Redactor([["{env:ANY}"]])
    for printed in (value, repr(value), json.dumps(value), *value.splitlines()):
        assert "half" not in redactor.public(printed)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("GET https://bob:pw@host/w?sig=abc failed.", "GET https://host/w failed."),
        ("['curl', '--token', 'abc def']", "['curl', '--token', '***']"),
        ("Namespace(hf_token='abc', size=3)", "Namespace(hf_token='***', size=3)"),
        ('{"password": "a b", "user": "bob"}', '{"password": "***", "user": "bob"}'),
        ("Authorization: Bearer abc.def.ghi", "Authorization: Bearer ***"),
        (f"invalid: hf_{'a1' * 17}", "invalid: ***"),
    ],
)
def test_an_unknown_secret_is_told_by_its_place(text, shown):
    assert Redactor().public(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        'Conv "/model/layer.0/Conv" and "/lib/fc/Gemm" read token_type_ids',
        "unexpected token: max_new_tokens=512, eos_token='</s>'",
        "usage: export.py [--token TOKEN] --password PASSWORD out",
        "could not download by default from https://cdn.example/npm/runtime@1.2/dist/a.js, 3 / 4",
        "https://bob.example/{env:FOLDER}/m.onnx --token {env:ANY}",
    ],
)
def test_innocent_text_stays(monkeypatch, text):
    for name, value in {"CACHE_KEY": "model", "NO_TOKEN": "1", "QUEUE": "redis://default@host"}.items():
        monkeypatch.setenv(name, value)
    assert Redactor([["https://host/m?export=download"]]).public(text) == text


def test_no_folder_of_this_machine_leaves_it(tmp_path, monkeypatch):
    home = tmp_path.resolve() / "Ann Lee"
    (home / "zoo").mkdir(parents=True)
    (home / "zoo-2").mkdir()
    monkeypatch.chdir(home / "zoo")
    text = f'File "{home}/zoo/a.py" in {home}/zoo: no {home}/zoo-2/w.pt, file://{home}/b or {os.__file__}'
    assert Redactor().public(text) == 'File "a.py" in .: no w.pt, file://b or os.py'
    assert Redactor().without_secrets(text) == text


def test_a_command_gets_values_as_they_are_and_its_error_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "a {output} {env:B}")
    written = run_command(["sh", "-c", 'printf %s "$0" > "$1"', "<{env:WORD}>", "{output}"], tmp_path / "1")
    assert written.read_text() == "<a {output} {env:B}>"
    monkeypatch.setenv("WORD", SECRET * 1000)  # longer than what is shown of the output
    with pytest.raises(BuildError) as failure:
        run_command(["sh", "-c", 'echo "no $0"; exit 1', "{env:WORD}", "{output}"], tmp_path / "2")
    assert failure.value.details == ["| no ***"]
    with pytest.raises(BuildError, match="variable NEVER_SET is not set"):
        run_command(["true", "{env:NEVER_SET}", "{output}"], tmp_path / "3")


@pytest.mark.parametrize(
    ("url", "written", "values"),
    [
        ("http://h/m?id=7&download=true", "http://h/m?id=7&download=true", []),
        ("http://bob:p%40ss@h:1/m", "http://bob:{env:_2_B_URL_PASSWORD}@h:1/m", ["p@ss"]),
        ("http://t0ken@h/m", "http://{env:_2_B_URL_TOKEN}@h/m", ["t0ken"]),
        ("http://t0ken:x-oauth-basic@h/m", "http://{env:_2_B_URL_TOKEN}:x-oauth-basic@h/m", ["t0ken"]),
        ("http://h/m?se=2030-01-01&sig=a%2Bb", "http://h/m?se=2030-01-01&sig={env:_2_B_URL_SIG}", ["a%2Bb"]),
        ("http://h/m?t=abcdef&t=ghijkl", "http://h/m?t={env:_2_B_URL_T}&t={env:_2_B_URL_T_2}", ["abcdef", "ghijkl"]),
        ("http://h/m?abcdefgh==", "http://h/m?{env:_2_B_URL_QUERY}", ["abcdefgh=="]),
        ("http://h/m?key=from-the-shell", "http://h/m?key={env:MY_TOKEN}", ["from-the-shell"]),
    ],
)
def test_an_address_is_written_with_variables_that_give_it_back(monkeypatch, url, written, values):
    monkeypatch.setenv("MY_TOKEN", "from-the-shell")
    address, variables = with_references(url, "2-b")
    assert address == written
    assert with_references(address, "2-b") == (address, {})
    for name, value in zip(variables, values, strict=True):
        monkeypatch.setenv(name, value)
    assert fill_address(address) == url
