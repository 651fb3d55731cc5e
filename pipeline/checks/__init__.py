"""Does an artifact still compute what its source does?

`equivalence` is the entry point. It makes a `plan` of the chain, chooses `samples`, and has `compare` run the files
within their `tolerance`. After a mismatch, `locate` finds the layer. `trial` compares a backend's runtime.
"""
