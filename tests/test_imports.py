"""The package's imports run one way. The order of its layers is checked by `lint-imports`."""

import pkgutil

import grimp
import pytest

import pipeline


@pytest.fixture(scope="module")
def imports():
    """Imports inside functions count, and so do those under `TYPE_CHECKING`."""
    return grimp.build_graph("pipeline", cache_dir=None)


@pytest.mark.parametrize("part", [name for _, name, _ in pkgutil.iter_modules(pipeline.__path__)])
def test_no_modules_import_each_other_in_a_circle(imports, part):
    modules = sorted(name for name in imports.modules if name.split(".")[1:2] == [part])
    circles = [
        " -> ".join([module, *way_back])
        for module in modules
        for imported in sorted(imports.find_modules_directly_imported_by(module))
        if (way_back := imports.find_shortest_chain(imported, module))
    ]
    assert modules and circles == []
