"""Work on single model files, outside any build: looking at them, comparing them, and trying steps and rules."""
