import subprocess
import sys

import pytest

from pipeline.errors import BuildError
from pipeline.sources.command import run_command


@pytest.mark.parametrize("through_shell", [False, True])
def test_python_is_the_zoos_own_outside_a_virtual_environment(tmp_path, monkeypatch, through_shell):
    base = sys._base_executable
    prefix = subprocess.check_output([base, "-c", "import sys; print(sys.prefix, end='')"], text=True)
    monkeypatch.setattr(sys, "executable", base)
    monkeypatch.setattr(sys, "prefix", sys.base_prefix)
    monkeypatch.setenv("PATH", str(tmp_path))
    command = ["python", "-c", "import sys; open(sys.argv[1], 'w').write(sys.prefix)", "{output}"]
    written = run_command(["/bin/sh", "-c", '"$@"', "sh"] * through_shell + command, tmp_path / "scratch")
    assert written.read_text() == prefix


def test_an_oversized_output_is_refused(tmp_path):
    with pytest.raises(BuildError, match="2 GB at most"):
        run_command(["python", "-c", "import sys; open(sys.argv[1], 'w').truncate(1 << 40)", "{output}"], tmp_path)
