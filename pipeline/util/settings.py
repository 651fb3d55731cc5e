"""Settings in the environment."""

import math
import os

from pipeline.errors import BuildError


def setting(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def is_on(variable: str) -> bool:
    return setting(variable).lower() not in ("", "0", "false", "no", "off")


def number_setting(variable: str, default: float, lowest: float = 0, highest: int = 10**6) -> float:
    try:
        value = float(setting(variable) or default)
    except ValueError:
        value = math.nan
    if not lowest <= value <= highest:
        raise BuildError(f'{variable} is "{setting(variable)}"', fix=f"set it to a number from {lowest} to {highest}")
    return value
