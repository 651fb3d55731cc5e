"""The operator sets that an edited model and its functions import."""

from collections.abc import Mapping

import onnx

from pipeline.graph.fields import replace_all
from pipeline.graph.surgeon.scopes import Scope
from pipeline.onnx_io import walk


def write_opsets(roots: list[Scope], model: onnx.ModelProto) -> None:
    """`roots` are the main graph's scope, then those of the model's functions."""
    main, *functions = roots
    before = walk.opset(model)
    versions = {walk.plain_domain(entry.domain): entry.version for entry in model.opset_import}
    for function in functions:
        versions = {
            walk.plain_domain(entry.domain): entry.version for entry in function.graph.import_domains or ()
        } | versions
    new_domains = {walk.plain_domain(function.graph.domain) for function in functions if not function.origin}
    _write(main, model, _chosen_opset(main), {"": main.graph.opset} | versions, new_domains)
    versions |= {walk.plain_domain(entry.domain): entry.version for entry in model.opset_import}
    after = walk.opset(model)
    for function, proto in zip(functions, model.functions, strict=True):
        # The checker wants each operator to have one version throughout a model.
        follows = after != before and function.graph.opset == before
        _write(function, proto, _chosen_opset(function) or (after if follows else 0), versions, set())


def _chosen_opset(root: Scope) -> int:
    """The version that the step assigned to `opset`, or 0."""
    unchosen = root.origin.opset if root.origin else root.graph.DEFAULT_OPSET
    return 0 if root.graph.opset == unchosen else int(root.graph.opset)


def _write(
    root: Scope, target: onnx.ModelProto | onnx.FunctionProto, opset: int, versions: Mapping[str, int], extra: set[str]
) -> None:
    # gs.export_onnx adds domains to the graph's list in hash order.
    known = {entry.domain: index for index, entry in enumerate(target.opset_import)}
    entries = sorted(root.graph.import_domains or (), key=lambda e: (known.get(e.domain, len(known)), e.domain))
    replace_all(target.opset_import, entries)
    domains = {node.domain for scope in root.nested() for node in scope.nodes}
    needed = set(map(walk.plain_domain, domains)) | extra
    if opset or (root.constants and isinstance(target, onnx.FunctionProto)):
        needed.add("")
    for domain in sorted(needed - {walk.plain_domain(entry.domain) for entry in target.opset_import}):
        target.opset_import.add(domain=domain, version=versions.get(domain, 1))
    for entry in target.opset_import:
        if opset and not walk.plain_domain(entry.domain):
            entry.version = opset
