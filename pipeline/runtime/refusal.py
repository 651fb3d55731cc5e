"""A runtime's refusal of a model, in a form that the parent process can catch without importing the runtime."""

from pipeline.errors import BuildError


class Refused(BuildError):
    """The model could not be loaded or run. `details` holds the runtime's own words, without any folder."""

    loaded = False
    """Whether it was the run that failed, and not the load."""
    sample = 0
    """Which of the feeds the run failed on."""
    lacks_operator = False
    """Whether the runtime merely has no kernel for an operator, a type or an opset."""
