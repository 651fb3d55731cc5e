"""Running the real command, and looking at what it left."""

import json


def reported(zoo, *arguments, **options):
    return json.loads(zoo.zoomake(*arguments, "--json", **options).stdout)


def refusal(zoo, *arguments, **options):
    run = zoo.zoomake(*arguments, check=False, **options)
    assert run.returncode == 2, run.output
    assert run.stderr.count("fix: ") == 1, run.stderr
    return run.stderr


def snapshot(folder):
    """Every file's content and time, and every folder's time."""
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}
