"""The limits on downloading and unpacking, and the environment variables that change them."""

from dataclasses import dataclass

from pipeline.errors import BuildError
from pipeline.util.settings import number_setting, setting
from pipeline.util.units import parse_size, size_text

_MAX_BYTES = 64 * 10**9
_ALWAYS_UNPACKED_BYTES = 10**9
_MAX_UNPACK_RATIO = 100  # real weights shrink by a few times at most


@dataclass(frozen=True)
class RetryPolicy:
    """How long a download waits, and how often it tries."""

    timeout: float
    retries: int
    backoff: float
    min_speed: int

    @classmethod
    def from_environment(cls) -> "RetryPolicy":
        return cls(
            timeout=number_setting("ZOOMAKE_DOWNLOAD_TIMEOUT", 15, lowest=0.01),
            retries=int(number_setting("ZOOMAKE_DOWNLOAD_RETRIES", 4)),
            backoff=number_setting("ZOOMAKE_DOWNLOAD_BACKOFF", 0.25),
            min_speed=_size("ZOOMAKE_DOWNLOAD_MIN_SPEED", 1000),
        )


@dataclass(frozen=True)
class SizeLimit:
    activity: str
    variable: str
    most: int

    def check(self, name: str, size: int) -> None:
        if size > self.most:
            raise BuildError(
                f"{name} is past the {self.activity} limit of {size_text(self.most)}",
                details=[f"it takes {size_text(size)} or more"],
                fix=f"if you trust the file, raise the limit with {self.variable}, in bytes or like 100GB",
            )


def download_limit() -> SizeLimit:
    variable = "ZOOMAKE_MAX_DOWNLOAD_BYTES"
    return SizeLimit("download", variable, _size(variable, _MAX_BYTES))


def unpack_limit(packed_bytes: int) -> SizeLimit:
    variable = "ZOOMAKE_MAX_UNPACK_BYTES"
    default = min(max(_ALWAYS_UNPACKED_BYTES, _MAX_UNPACK_RATIO * packed_bytes), _MAX_BYTES)
    return SizeLimit("unpack", variable, _size(variable, default))


def _size(variable: str, default: int) -> int:
    text = setting(variable)
    return int(parse_size(text, variable)) if text else default
