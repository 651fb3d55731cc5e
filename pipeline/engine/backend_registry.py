"""The backends that a zoo can use. What they declare is kept by their code's hash, so reading it imports no library."""

from collections.abc import Iterator, Mapping, Sequence

from pipeline.backends.registry import BUILT_IN, BackendInfo
from pipeline.engine.code import Code
from pipeline.engine.keys import key_of
from pipeline.engine.own_code import backend_code
from pipeline.engine.step_registry import importing, require_plugin
from pipeline.engine.workers import Workers
from pipeline.errors import BuildError
from pipeline.manifest.places import place
from pipeline.store.journal import Journal
from pipeline.work import read_backends

_TABLE = "backends"


class BackendRegistry(Mapping[str, BackendInfo]):
    """A built-in backend is described when it is first asked for."""

    def __init__(self, journal: Journal, code: Code, workers: Workers, plugins: Sequence[str]) -> None:
        self._journal = journal
        self._code = code
        self._workers = workers
        self._known: dict[str, BackendInfo] = {}
        for plugin in dict.fromkeys(plugins):
            for info in self._declared_in(require_plugin(plugin, place(["zoo", "plugins"])), plugin):
                first = self._known.setdefault(info.name, info)
                if info.name in BUILT_IN or first.home != info.home:
                    rivals = f"{'zoomake' if info.name in BUILT_IN else first.plugin} and {plugin}"
                    what = f'the backend "{info.name}" is defined by both {rivals}'
                    raise BuildError(what, where=plugin, fix="rename yours")
        self._names = [*BUILT_IN, *self._known]

    def __getitem__(self, name: str) -> BackendInfo:
        if name not in self._known:
            self._known |= {info.name: info for info in self._declared_in(BUILT_IN[name], "")}
        return self._known[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def _declared_in(self, home: str, plugin: str) -> list[BackendInfo]:
        """`home` is a module of zoomake, or the file `plugin`."""
        theirs = self._code.of_file(plugin).parts if plugin else {}
        key = key_of(self._code.of_own(backend_code("" if plugin else home)).parts | theirs)
        known_key, found = self._journal.tables[_TABLE].get(home, ("", []))
        if known_key != key:
            with importing(home, place(["zoo", "plugins"]) if plugin else ""):
                found = self._workers.call(read_backends, home, plugin)
            self._journal.put(_TABLE, home, [key, found])
        return [BackendInfo(**fields) for fields in found]
