"""Runs `zoomake add` on each model, in one process so that imports are paid once: add_each.py BACKEND,... MODEL ..."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    for model in sys.argv[2:]:
        main(["add", model, *(f"--backend={name}" for name in sys.argv[1].split(","))])
