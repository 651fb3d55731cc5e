"""Does an artifact still compute what its source does?

`equivalence` is the entry point. It gathers `cases` from the `proof`, from running the chain's `sections`, and from its
other sources, and `judge` turns them into the verdict. `trial` gives the cases of a backend's runtime.
"""
