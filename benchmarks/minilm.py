"""Two targets of MiniLM, three edits each: zoomake beside make, Snakemake, DVC, Olive and one script."""

import itertools
import json
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tomli

from benchmarks import peers
from benchmarks.measure import Contestant, bytes_below, race, remover, run
from benchmarks.table import Table
from benchmarks.zoos import DOIT, REPOSITORY, SCRIPTS, cold, require_statuses, script, write_zoo

Plan = dict[str, list[dict[str, Any]]]

_EXPOSED_NODE = "/encoder/layer.4/output/LayerNorm/Add_1"
_LAST_FILES = ("short.3.onnx", "long.3.onnx")


def compare(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    source, plan = _download(home / "download"), _plan("embeddings")
    ours, unchecked = cold("zoomake `-n 1`", home / "ours"), cold("unchecked", home / "unchecked")
    parallel = cold("-n 2", home / "two", "-n", "2")
    for contestant in (ours, unchecked, parallel):
        write_zoo(contestant.folder, _models(plan, verify=contestant is not unchecked))
    rivals = [_make(home / "make", plan), _script(home / "script", plan)]
    for name, set_up in (("snakemake", _snakemake), ("dvc", _dvc), ("olive", _olive)):
        if programs := peers.programs(peer_home, name):
            rivals.append(set_up(home / name, plan, programs))
        else:
            table.notes.append(f"{name} is not installed, and was left out; `--peers` installs it.")
    for contestant in (ours, unchecked, parallel, *rivals):
        shutil.copyfile(source, contestant.folder / "source.onnx")
    race([ours, unchecked, parallel, *rivals], rounds)
    for rival in rivals:
        files = [f"{target}/model.onnx" for target in plan] if rival.name == "Olive" else _LAST_FILES
        for target, file in zip(plan, files, strict=True):
            script("same_results.py", rival.folder, file, ours.folder / f"dist/minilm/{target}/model.onnx")
    table.add("MiniLM, cold", ours, *rivals)
    table.add("The same with `verify = false`", unchecked, *rivals[:2])
    table.add("MiniLM, cold, `-n 2`", parallel, ours)
    used, size = bytes_below(ours.folder / "build") / 1e6, source.stat().st_size / 1e6
    table.notes.append(f"MiniLM's `build/` takes {used:.1f} MB, for a source of {size:.1f} MB and six step files.")
    table.add("MiniLM, one parameter of a last step changed", *_after_an_edit(ours.folder, rivals[0].folder, rounds))


def _plan(last_name: str) -> Plan:
    """Only the target "long" takes `last_name`."""
    return {
        target: [
            {"use": "set_input_shapes", "dims": {"batch_size": 1, "sequence_length": length}},
            {"use": "set_outputs", "outputs": ["last_hidden_state", f"{_EXPOSED_NODE}_output_0"]},
            {"use": "rename", "names": {"last_hidden_state": name}},
        ]
        for target, length, name in (("short", 128, "embeddings"), ("long", 256, last_name))
    }


def _models(plan: Plan, *, verify: bool) -> dict[str, Any]:
    targets = {target: {"backend": "onnx", "steps": steps} for target, steps in plan.items()}
    return {"minilm": {"source": {"path": "source.onnx"}, "verify": verify, "targets": targets}}


def _download(folder: Path) -> Path:
    source = tomli.loads((REPOSITORY / "models.toml").read_text())["models"]["minilm"]["source"]
    write_zoo(folder, {"minilm": {"source": source, "verify": False}})
    run(DOIT, folder)
    return folder / "dist/minilm/onnx/model.onnx"


def _after_an_edit(zoo: Path, make: Path, rounds: int) -> list[Contestant]:
    def each_time_another(write: Callable[[Plan], object]) -> Callable[[], object]:
        numbers = itertools.count()
        return lambda: write(_plan(f"name_{next(numbers)}"))

    edit_zoo = each_time_another(lambda plan: write_zoo(zoo, _models(plan, verify=True)))
    contestants = [
        Contestant("zoomake", zoo, DOIT, edit_zoo, lambda: require_statuses(zoo, {"fresh", "ran"})),
        Contestant("make", make, ["make"], each_time_another(lambda plan: list(_rules(make, plan)))),
    ]
    race(contestants, rounds)
    return contestants


def _rules(folder: Path, plan: Plan) -> Iterator[tuple[list[str], str, str]]:
    """Each step's inputs, output and command. Its parameters go into a file, so that make sees them change."""
    folder.mkdir(parents=True, exist_ok=True)
    for target, steps in plan.items():
        before = "source.onnx"
        for number, step in enumerate(steps, 1):
            parameters, after = folder / f"{target}.{number}.json", f"{target}.{number}.onnx"
            if not parameters.exists() or parameters.read_text() != json.dumps({after: [step]}):
                parameters.write_text(json.dumps({after: [step]}))
            command = shlex.join([sys.executable, str(SCRIPTS / "edit.py"), before, parameters.name])
            yield [before, parameters.name], after, command
            before = after


def _make(folder: Path, plan: Plan) -> Contestant:
    rules = [f"{output}: {' '.join(inputs)}\n\t{command}\n" for inputs, output, command in _rules(folder, plan)]
    (folder / "Makefile").write_text(f"all: {' '.join(_LAST_FILES)}\n" + "".join(rules))
    return Contestant("make", folder, ["make"], remover(folder, "*.?.onnx"))


def _snakemake(folder: Path, plan: Plan, programs: Path) -> Contestant:
    rules = [
        f"rule:\n    input: {inputs!r}\n    output: {output!r}\n    shell: {command!r}\n"
        for inputs, output, command in _rules(folder, plan)
    ]
    (folder / "Snakefile").write_text(f"rule all:\n    input: {_LAST_FILES!r}\n" + "".join(rules))
    command = [str(programs / "snakemake"), "--cores", "1"]
    return Contestant("Snakemake", folder, command, remover(folder, "*.?.onnx", ".snakemake"))


def _dvc(folder: Path, plan: Plan, programs: Path) -> Contestant:
    stages = {
        output.replace(".", "_"): {"cmd": command, "deps": inputs, "outs": [output]}
        for inputs, output, command in _rules(folder, plan)
    }
    (folder / "dvc.yaml").write_text(json.dumps({"stages": stages}))  # JSON is YAML
    (folder / ".dvc").mkdir(exist_ok=True)
    (folder / ".dvc/config").write_text(
        f"[core]\nno_scm = true\nanalytics = false\ncheck_update = false\nsite_cache_dir = {folder / '.dvc/site'}\n"
    )
    fresh_start = remover(folder, "*.?.onnx", "dvc.lock", ".dvc/cache", ".dvc/tmp", ".dvc/site")
    return Contestant("DVC", folder, [programs / "dvc", "repro"], fresh_start)


def _script(folder: Path, plan: Plan) -> Contestant:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan.json").write_text(json.dumps(dict(zip(_LAST_FILES, plan.values(), strict=True))))
    command = [sys.executable, str(SCRIPTS / "edit.py"), "source.onnx", "plan.json"]
    return Contestant("one script", folder, command, remover(folder, "*.?.onnx"))


def _olive(folder: Path, plan: Plan, programs: Path) -> Contestant:
    """Both workflows run in one process, so that Olive is imported once."""
    folder.mkdir(parents=True, exist_ok=True)
    for target, (shapes, _, rename) in plan.items():
        dims, names = shapes["dims"], rename["names"]
        renaming = {"surgeon": "RenameOutputs", "old_names": [*names], "new_names": [*names.values()]}
        passes = {
            "shapes": {"type": "DynamicToFixedShape", "dim_param": [*dims], "dim_value": [*dims.values()]},
            "outputs": {
                "type": "GraphSurgeries",
                "surgeries": [{"surgeon": "ExposeOutputs", "names": [_EXPOSED_NODE]}],
            },
            "rename": {"type": "GraphSurgeries", "surgeries": [renaming]},
        }
        model = {"type": "ONNXModel", "model_path": "source.onnx"}
        workflow = {"input_model": model, "passes": passes, "output_dir": target, "cache_dir": "cache"}
        (folder / f"{target}.json").write_text(json.dumps(workflow))
    program = f"from olive.workflows import run\nfor target in {[*plan]}: run(target + '.json')"
    return Contestant("Olive", folder, [programs / "python", "-c", program], remover(folder, "cache", *plan))
