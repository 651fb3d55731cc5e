import onnx
import pytest

from pipeline.graph import op_groups

GROUPS = {name: group for name, group in vars(op_groups).items() if name.isupper()}


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_holds_only_standard_operators(name):
    assert GROUPS[name] and all(map(onnx.defs.has, GROUPS[name]))


@pytest.mark.parametrize("operator", sorted(op_groups.MOVING))
def test_an_operator_that_moves_values_gives_the_type_of_its_first_input(operator):
    schema = onnx.defs.get_schema(operator)
    assert {output.type_str for output in schema.outputs} == {schema.inputs[0].type_str}
