"""Telling a lack of memory from other failures."""

import re
import sys

# In the words of C++, onnxruntime, OpenCV, protobuf, the dynamic loader and the libraries that start threads.
_FAILED_ALLOCATION = re.compile(
    r"bad[_ ]alloc|(failed to|cannot|unable to) allocate|out of memory|alloc failed|failed to map segment"
    r"|can't start new thread|pthread_create failed",
    re.IGNORECASE,
)


def lacks_memory(failure: object) -> bool:
    """Whether an error or a message tells that this process has reached its limit on memory.

    With no limit, only a request beyond all the machine has is turned down, and that is the model's doing.
    """
    return _is_limited() and (isinstance(failure, MemoryError) or bool(_FAILED_ALLOCATION.search(str(failure))))


def _is_limited() -> bool:
    if sys.platform == "win32":
        return False
    import resource

    limits = (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    return any(resource.getrlimit(limit)[0] != resource.RLIM_INFINITY for limit in limits)
