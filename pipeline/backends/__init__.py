"""The runtimes and compilers that artifacts are built for.

Each backend is one file, or one folder with its operator table, and is declared there with `base.backend`.
`runner` is what the engine calls. The other modules hold what several backends share.
"""
