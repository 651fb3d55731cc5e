"""List the built-in steps and the zoo's plug-in steps, or tell all about one."""

import argparse

from pipeline.cli.options import add_plugin_option
from pipeline.cli.output import add_json_option, print_lines, report, section, table
from pipeline.engine.step_registry import StepInfo
from pipeline.errors import unknown
from pipeline.workbench.known_steps import known_steps
from pipeline.workbench.reference import markdown, parameter_rows

EXAMPLE = """
zoomake steps
zoomake steps set_outputs
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a step")
    add_plugin_option(parser)
    form = parser.add_mutually_exclusive_group()
    add_json_option(form)
    form.add_argument("--markdown", action="store_true", help="print a page of reference")


def run(arguments: argparse.Namespace) -> int:
    known = known_steps(arguments.plugin)
    if arguments.name and arguments.name not in known:
        raise unknown("step", arguments.name, known)
    steps = [known[arguments.name]] if arguments.name else list(known.values())
    if arguments.markdown:
        print_lines(markdown(steps))
    else:
        report(arguments, {"steps": list(map(_record, steps))}, _page(steps[0]) if arguments.name else _listing(steps))
    return 0


def _record(step: StepInfo) -> dict[str, object]:
    return {
        "name": step.name,
        "plugin": step.plugin,
        "changes": step.changes,
        "help": step.help,
        "parameters": step.schema,
    }


def _listing(steps: list[StepInfo]) -> list[str]:
    rows = []
    for step in steps:
        rows.append([step.name, step.help.partition("\n")[0] + (f" ({step.plugin})" if step.plugin else "")])
        if parameters := step.schema["properties"]:
            rows.append(["", f"  takes {', '.join(parameters)}"])
    return [*table(rows), "", "`zoomake steps NAME` tells more."]


def _page(step: StepInfo) -> list[str]:
    heading = f"{step.name} ({step.plugin or 'built in'}); changes: {step.changes}"
    return [heading, "", *step.help.split("\n"), *section("parameters", parameter_rows(step))]
