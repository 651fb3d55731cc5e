"""Small things that tests of many kinds need."""

import hashlib
import os
import time
from pathlib import Path

REPOSITORY = Path(__file__).parent.parent


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def wait_until(condition, process=None):
    """`process` must not end meanwhile."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.005)
    return result


def python_path(first):
    """For a child process that imports from `first`, if given, and from this checkout."""
    return os.pathsep.join(filter(None, [str(first or ""), str(REPOSITORY)]))


def pretend_version(folder, library, version):
    """Returns the folder. With it on Python's path, the library seems to have this version."""
    record = folder / f"{library.replace('-', '_')}-{version}.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {library}\nVersion: {version}\n")
    return str(folder)
