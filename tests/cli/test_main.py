"""What every subcommand has in common."""

import importlib
import shlex

import pytest

from pipeline.cli import COMMANDS, main, parser_of
from tests.cli.commands import refusal
from tests.zoo import Zoo


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_that_parses(zoo, name):
    text = zoo.zoomake(name, "--help").stdout
    examples = [shlex.split(line.partition(">")[0]) for line in text.partition("example:\n")[2].splitlines()]
    own = [words[2:] for words in examples if words[:2] == ["zoomake", name]]
    assert own
    for words in own:
        parser_of(name, importlib.import_module(f"pipeline.cli.{name}")).parse_intermixed_args(words)
    assert "--json" in text


def test_the_overview_lists_every_command(capsys):
    assert main([]) == 0
    text = capsys.readouterr().out
    assert all(f"\n  {name} " in text for name in COMMANDS)


def test_a_mistyped_command_gets_the_nearest(zoo):
    run = zoo.zoomake("inspet", check=False)
    assert run.returncode == 2
    assert 'did you mean "inspect"' in run.stderr


def test_a_near_miss_gets_its_own_hint(zoo):
    zoo.manifest("")
    assert "run `doit build`" in refusal(zoo, "build")
    assert "begin it with https://" in refusal(zoo, "add", "127.0.0.1:1/m.onnx")
    assert f"go to the zoo in {zoo.root}" in refusal(Zoo(zoo.root / "below"), "plan")
