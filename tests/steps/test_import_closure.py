"""A worker pays for each import, so a simple step must not import the large parts of `graph`."""

import grimp
import pytest


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("pipeline", exclude_type_checking_imports=True, cache_dir=None)


@pytest.mark.parametrize("step", ["rename", "set_metadata", "set_outputs", "extract", "set_input_shapes"])
def test_a_simple_step_imports_neither_the_opset_converter_nor_the_folder(imports, step):
    reached = imports.find_upstream_modules(f"pipeline.steps.{step}")
    assert "pipeline.api" in reached
    assert [name for name in reached if name.startswith(("pipeline.graph.opsets", "pipeline.graph.folding"))] == []
