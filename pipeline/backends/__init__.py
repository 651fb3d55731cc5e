"""The runtimes and compilers that artifacts are built for.

`registry` declares the backends, and `runner` is what the engine calls. Each backend is one file, or one folder with
its operator table, and defines what `base.Implementation` lists. The other modules hold what several backends share.
"""
