import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.steps.set_metadata import set_metadata
from tests.models import dense_model
from tests.runner import apply_reporting, apply_step


def labelled(*entries):
    model = dense_model()
    for key, value in entries:
        model.metadata_props.add(key=key, value=value)
    return model


def test_sets_new_and_present_keys_and_nothing_else():
    source = labelled(("task", "detect"), ("author", "someone"))
    result = apply_step(set_metadata, source, values={"task": "größe <b>\n", "empty": ""})
    assert [(entry.key, entry.value) for entry in result.metadata_props] == [
        ("task", "größe <b>\n"),
        ("author", "someone"),
        ("empty", ""),
    ]
    assert result.graph.node == source.graph.node
    assert result.graph.initializer[0].raw_data == source.graph.initializer[0].raw_data


def test_the_order_of_the_table_does_not_shape_the_model():
    first, second = (apply_step(set_metadata, dense_model(), values=dict.fromkeys(keys, "1")) for keys in ("ab", "ba"))
    assert first.SerializeToString() == second.SerializeToString()


def test_a_key_that_was_listed_twice_is_listed_once():
    result = apply_step(set_metadata, labelled(("task", "a"), ("task", "b")), values={"task": "c"})
    assert [(entry.key, entry.value) for entry in result.metadata_props] == [("task", "c")]


def test_no_change_is_no_error():
    result, report = apply_reporting(set_metadata, labelled(("task", "a")), values={"task": "a"})
    assert (report.changed, len(result.metadata_props)) == ([], 1)


TABLES = st.dictionaries(st.sampled_from(["task", "Task", "größe", "a b"]), st.text(max_size=3))


@given(TABLES, TABLES)
@pytest.mark.slow
def test_any_table_is_merged_as_a_dict_would_be(present, values):
    result, report = apply_reporting(set_metadata, labelled(*present.items()), values=values)
    assert sorted((entry.key, entry.value) for entry in result.metadata_props) == sorted((present | values).items())
    assert len(report.changed) == len(values.items() - present.items())
