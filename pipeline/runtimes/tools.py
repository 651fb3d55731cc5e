"""The environments that `zoomake install` makes, at the versions that this release was tested with."""

from collections.abc import Callable
from pathlib import Path

from pipeline.runtimes.environment import Environment
from pipeline.util import installed

ENVIRONMENT = "environment:"
"""In front of a library's name, it says that this is one of the environments here."""

WEB = Environment("web", ("web",), conda=("nodejs ==22.22.3",), npm=("onnxruntime-web@1.31.1",), programs=("node",))
# Only pnnx's launcher needs torch, and the native program beside it is the one that is run.
PNNX = Environment("pnnx", ("ncnn",), pip="pnnx==20261020", programs=("pnnx",))
ONNX2TF = Environment(
    "onnx2tf",
    ("litert", "ethos_u"),
    pip="""
        onnx2tf==2.6.9 ai-edge-litert==2.1.2 backports.strenum==1.2.8 colorama==0.4.6 flatbuffers==25.12.19 h5py==3.14.0
        markdown-it-py==4.4.0 mdurl==0.1.2 ml-dtypes==0.5.4 mpmath==1.3.0 numpy==2.2.6 onnx==1.20.1 onnx-ir==1.2.0
        onnxoptimizer==0.4.2 onnxruntime==1.26.0 onnxscript==0.6.2 onnxsim==0.6.5 opencv-python-headless==4.13.0.92
        packaging==26.4 protobuf==7.35.1 psutil==5.9.5 pygments==2.21.1 rich==15.0.0 setuptools==81.0.0 sne4onnx==2.0.1
        sng4onnx==2.0.1 sympy==1.14.0 tqdm==4.67.1 typing-extensions==4.16.0
    """,
    programs=("onnx2tf",),
    imports=("onnx2tf.onnx2tf",),
)
EXPORTER = Environment(
    "export",
    ("export",),
    # On Linux, the torch that pip finds brings gigabytes of CUDA.
    conda=("python 3.12.*", "pip", "pytorch-cpu ==2.13.0", "torchvision ==0.28.0 cpu*", "numpy ==2.5.4"),
    pip="""
        optimum-onnx==0.1.0 accelerate==1.16.0 certifi==2026.10.19.post1 charset-normalizer==3.5.3 colorama==0.4.6
        flatbuffers==26.12.11 huggingface-hub==0.36.2 idna==3.22 ml-dtypes==0.5.4 onnx==1.24.0 onnxruntime==1.32.0
        optimum==2.1.0 protobuf==7.37.1 psutil==7.2.2 pyyaml==6.0.5 regex==2026.12.28 requests==2.34.2
        safetensors==0.8.0 sentencepiece==0.2.3 timm==1.0.32 tokenizers==0.22.2 tqdm==4.70.2 transformers==4.57.6
        urllib3==2.8.1
    """,
    imports=("optimum.exporters.onnx.convert", "timm"),
    variables={
        "HF_HUB_OFFLINE": "1",  # zoomake downloads the checkpoint itself
        "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
    },
)
QNN = Environment(
    "qnn",
    ("qnn",),
    pip="""
        onnxruntime-qnn==2.7.0 flatbuffers==26.12.11 ml-dtypes==0.5.4 mpmath==1.3.0 numpy==2.4.6 onnx==1.24.0
        onnxruntime==1.32.0 packaging==26.4 protobuf==7.37.1 sympy==1.14.0 typing-extensions==4.16.0
    """,
    imports=("onnxruntime", "onnxruntime_qnn"),
    licence="Qualcomm's libraries in onnxruntime-qnn are under Qualcomm's own licence, which is in that package",
)
VELA = Environment(
    "vela", ("ethos_u",), pip="ethos-u-vela==5.2.0 flatbuffers==26.12.11 numpy==2.4.6", programs=("vela",)
)
RKNN = Environment(
    "rknn",
    ("rknn",),
    conda=("python 3.11.*", "pip", "pytorch ==2.4.0 cpu*", "numpy ==1.26.4", "setuptools <81"),
    pip="""
        rknn-toolkit2==2.5.0 fast-histogram==0.14 flatbuffers==26.12.11 onnx==1.18.0 onnxruntime==1.26.0
        opencv-python-headless==4.11.0.86 packaging==26.4 protobuf==4.25.4 psutil==7.2.2 ruamel.yaml==0.18.16
        scipy==1.15.3 tqdm==4.70.2
    """,
    imports=("rknn.api",),
    licence="rknn-toolkit2 is under Rockchip's own licence, for use with Rockchip's products; installing accepts it",
)

ENVIRONMENTS = {each.name: each for each in (WEB, PNNX, ONNX2TF, EXPORTER, QNN, VELA, RKNN)}


def find_program(name: str) -> Path | None:
    """The one that `zoomake install` has made, or else the one on PATH."""
    home = _home_of(name)
    return home.program(name) if home else installed.find_program(name)


def program_version(name: str, hash_of: Callable[[str], str]) -> str:
    """Empty if there is no such program."""
    home = _home_of(name)
    return home.version if home else installed.program_version(name, hash_of)


def environment_version(name: str) -> str:
    """Empty if it is not installed."""
    return ENVIRONMENTS[name].version if name in ENVIRONMENTS and ENVIRONMENTS[name].is_installed else ""


def find_npm_package(name: str) -> Path | None:
    """The zoo's own, or else the one that `zoomake install` has made, or else the one on NODE_PATH."""
    return installed.find_npm_package(name, [WEB.folder] if WEB.is_installed else [])


def npm_version(name: str) -> str:
    """Empty if the package is missing or damaged."""
    return installed.npm_version(package) if (package := find_npm_package(name)) else ""


def _home_of(program: str) -> Environment | None:
    return next((each for each in ENVIRONMENTS.values() if program in each.programs and each.is_installed), None)
