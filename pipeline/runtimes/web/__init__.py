"""Running a model in onnxruntime-web, in a Node process that lives as long as the model is loaded."""

import json
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.api import Tensors
from pipeline.runtimes import programs, usage
from pipeline.runtimes.refusal import Refused, refusal
from pipeline.runtimes.session import Feed, Model
from pipeline.util.process import describe_exit

_ANSWERED = b"zoomake: answered\n"
_LINES_KEPT = 100


class WebModel(Model):
    """Requests and tensors go through files in `scratch`, since a wrapper around Node may print into its pipe."""

    def __init__(
        self,
        node: Path,
        package: Path,
        release: str,
        path: Path,
        data_files: Sequence[str],
        scratch: Path,
        threads: int | None = None,
    ) -> None:
        self.name = f"{release} (wasm)"
        self._release, self._path, self._scratch = release, path, scratch
        data = [{"path": file, "data": str(path.with_name(file))} for file in data_files]
        request = {"package": str(package), "model": str(path), "data": data, "threads": threads or 1}
        (scratch / "model.json").write_text(json.dumps(request))
        self._node = programs.start(node, [str(Path(__file__).with_name("run.cjs"))], scratch, subprocess.PIPE)
        try:
            self._process = self._answer(loaded=False)
        except BaseException:
            self.close()
            raise

    def run(self, feed: Feed) -> Tensors:
        return {name: _received(tensor, self._scratch) for name, tensor in self._ask(feed)["outputs"].items()}

    def timer(self, feed: Feed) -> Callable[[], float]:
        return lambda: float(self._ask(feed)["seconds"])

    def peak_memory(self) -> tuple[int, int | None]:
        pid = self._process["pid"]  # Node may be behind a wrapper
        peak = usage.resident_bytes(pid, peak=True)
        return pid, peak and peak - self._process["idle"]

    def _ask(self, feed: Feed) -> dict[str, Any]:
        sent = {name: _sent(np.asarray(feed[name]), self._scratch / f"input{at}") for at, name in enumerate(feed)}
        (self._scratch / "feed.json").write_text(json.dumps(sent))
        assert self._node.stdin
        with suppress(BrokenPipeError):  # Node has died, which the missing answer shows
            self._node.stdin.write(b"\n")
            self._node.stdin.flush()
        return self._answer(loaded=True)

    def close(self) -> None:
        self._node.communicate()

    def _answer(self, *, loaded: bool) -> dict[str, Any]:
        said: deque[bytes] = deque(maxlen=_LINES_KEPT)
        for line in self._node.stdout or ():
            if line.endswith(_ANSWERED):
                break
            said.append(line)
        else:
            what = f"node {describe_exit(self._node.wait())} while it ran {self._release}"
            raise Refused(what, details=programs.last_words(b"".join(said), self._scratch))
        answer = json.loads((self._scratch / "answer.json").read_bytes())
        if "error" in answer:
            what = f"{self._release} cannot {'run' if loaded else 'load'} the model"
            raise refusal(what, answer["error"], self._path, loaded=loaded, lacks_operator=not loaded)
        return dict(answer)


def _sent(array: Any, file: Path) -> dict[str, Any]:
    if array.dtype.kind in "OSU":
        strings = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return {"type": "string", "dims": array.shape, "strings": strings}
    array.tofile(file)
    return {"type": array.dtype.name, "dims": array.shape, "file": file.name}


def _received(tensor: dict[str, Any], scratch: Path) -> Any:
    if "strings" in tensor:
        return np.array(tensor["strings"], object).reshape(tensor["dims"])
    return np.fromfile(scratch / tensor["file"], tensor["type"]).reshape(tensor["dims"])
