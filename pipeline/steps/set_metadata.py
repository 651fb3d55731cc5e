from collections.abc import Mapping

import onnx

from pipeline.api import Report, step
from pipeline.graph.fields import keep_only


@step(weights=False, cleanup=False)
def set_metadata(model: onnx.ModelProto, *, values: Mapping[str, str]) -> Report:
    """Set entries of the model's `metadata_props`.

    `values` maps each key to its text. A key that the model has already gets the new text, and its other keys stay.
    """
    first: dict[str, onnx.StringStringEntryProto] = {}
    keep_only(
        model.metadata_props, lambda entry: entry.key not in values or first.setdefault(entry.key, entry) is entry
    )
    report = Report()
    for key in sorted(values):  # the order of a manifest's table is no part of a job's key
        if key not in first or first[key].value != values[key]:
            (first[key] if key in first else model.metadata_props.add(key=key)).value = values[key]
            report.changed.append(f'set "{key}"')
    return report
