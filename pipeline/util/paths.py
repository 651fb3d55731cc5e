"""Where a zoo keeps what, relative to its folder."""

import os

MANIFEST_FILE = "models.toml"
BUILD, DIST = "build", "dist"
STATE = f"{BUILD}/.state"
SCRATCH = f"{STATE}/scratch"
BASELINES = f"{STATE}/baselines"
"""The sources as converters wrote them, to time artifacts beside."""
JOURNAL = f"{STATE}/journal"
LAST_RUN = f"{BUILD}/last-run.json"
INDEX, SUMS, PAGE = f"{DIST}/index.json", f"{DIST}/SHA256SUMS", f"{DIST}/index.html"
INDEX_FILES = (INDEX, SUMS, PAGE)
DATA_SUFFIX = ".data"
"""Appended to a model file's name to name its external data file."""
TRIAL_PREFIX = ".trial-"
"""The prefix of a temporary file or folder that a job makes beside a model's weights."""


def model_folder(model: str) -> str:
    return f"{BUILD}/{model}"


def artifact_folder(model: str, target: str) -> str:
    return f"{DIST}/{model}/{target}"


def evidence_file(model: str, target: str) -> str:
    return f"{model_folder(model)}/{target}.failing-input.npz"


def portable(path: str) -> str:
    """A path without what ties it to this machine."""
    return os.path.basename(path.rstrip("/")) if os.path.isabs(path) else path.replace(os.sep, "/")
