"""The alternatives, each installed in an environment of its own."""

import importlib.metadata
import subprocess
import sys
import venv
from pathlib import Path

_REQUIREMENTS = {
    "snakemake": ["snakemake==9.27.2"],
    "dvc": ["dvc==3.67.1"],
    "olive": ["olive-ai==0.13.0", "requests", "opentelemetry-sdk==1.39.1", "torch==2.13.0"],
    "nncf": ["nncf==3.4.0", "sympy"],
    "ai-edge-quantizer": ["ai-edge-quantizer==0.10.0"],
}
# Olive edits models itself. NNCF shares its environment with onnxruntime's quantizer.
# The other two call scripts, which run in zoomake's environment.
_SAME_AS_OURS = {
    "olive": ("onnx", "onnxruntime", "numpy", "protobuf", "ml-dtypes"),
    "nncf": ("onnx", "onnxruntime", "openvino"),
}
_PROGRAMS = {"nncf": "ovc", "ai-edge-quantizer": "aeq"}


def install(home: Path) -> None:
    for name, requirements in _REQUIREMENTS.items():
        if not programs(home, name):
            print(f"installing {name} into {home / name}", file=sys.stderr)
            venv.create(home / name, with_pip=True)
            pins = [f"{library}=={importlib.metadata.version(library)}" for library in _SAME_AS_OURS.get(name, ())]
            subprocess.run([home / name / "bin/pip", "install", "--quiet", *requirements, *pins], check=True)


def programs(home: Path, name: str) -> Path | None:
    """The folder of the peer's programs, if it is installed."""
    return home / name / "bin" if (home / name / "bin" / _PROGRAMS.get(name, name)).exists() else None
