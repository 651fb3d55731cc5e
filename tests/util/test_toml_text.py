import pytest
import tomli

from pipeline.util.toml_text import toml_pairs


@pytest.mark.parametrize(
    "value",
    ["inf", "-inf", "nan", "1e-5", "2024-05-27", "07:32:00", "2024-05-27T07:32:00.5Z", '{ "a b" = ["\\u007f", true] }'],
)
def test_any_value_of_a_manifest_can_be_written_back(value):
    table = tomli.loads(f"key = {value}")
    assert repr(tomli.loads(toml_pairs(table))) == repr(table)
