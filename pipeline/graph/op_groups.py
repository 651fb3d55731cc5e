"""Groups of ONNX's standard operators, each named for the property that its members share.

Code that needs a slightly different set starts from one of these, and states its exceptions.
"""

CASTS = frozenset({"Cast", "CastLike"})
RESHAPING = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
"""The result holds each value of the first input once, in the same order."""
REORDERING = RESHAPING | {"Transpose"}
"""The result holds each value of the first input once."""
GATHERING = frozenset({"Gather", "GatherElements", "GatherND"})
MOVING = REORDERING | GATHERING | {"Slice", "Split", "Expand", "Tile"}
"""The results hold only values of the first input, which may be repeated or left out."""
INDEXING = GATHERING | {"ScatterElements", "ScatterND"}
"""The second input holds positions in the first."""
COMPARING = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
MEASURING = frozenset({"Shape", "Size"})
"""These read their input's shape, and none of its values."""
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
QDQ = frozenset({"QuantizeLinear", "DequantizeLinear"})
QDQ_PROPAGATING = frozenset({"MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})
"""onnxruntime's optimizer carries a quantization across these."""
