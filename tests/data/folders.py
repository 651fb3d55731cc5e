"""Folders of images for tests."""

import numpy as np
from PIL import Image

from tests.models import parse
from tests.real_models import corpus


def inputs(signature):
    return parse(f"g ({signature}) => (float y) {{ y = Constant<value_float = 1.0>() }}").graph.input


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_digits(folder):
    with np.load(corpus("models/digits.npz")) as digits:
        for number, (pixels, label) in enumerate(zip(digits["images"], digits["labels"], strict=True)):
            save_image(folder / str(label) / f"{number:03}.png", pixels)
