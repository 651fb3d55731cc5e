"""Fails unless two MiniLMs have the same inputs and give the same outputs: same_results.py A B."""

import sys

import numpy as np
import onnxruntime

interfaces, results = [], []
for file in sys.argv[1:]:
    session = onnxruntime.InferenceSession(file)
    inputs = {value.name: value.shape for value in session.get_inputs()}
    interfaces.append((inputs, [value.name for value in session.get_outputs()]))
    results.append(session.run(None, {name: np.ones(shape, np.int64) for name, shape in inputs.items()}))
np.testing.assert_equal(interfaces[0], interfaces[1])
np.testing.assert_allclose(results[0], results[1], atol=1e-4)
