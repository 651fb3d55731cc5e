"""Finding out whether an optional runtime can be used."""

import importlib
import re


def import_problem(module: str) -> str:
    """Why `module` cannot be used, reading on from its name, or nothing if it can."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError:
        return "is not installed"
    except (ImportError, OSError, AttributeError) as error:
        return f"cannot be imported ({re.sub(r'/[^ :]*/', '', ' '.join(str(error).split()))[:200]})"
    return ""
