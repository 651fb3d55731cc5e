"""Helpers that know nothing of models or builds: text, units, settings, paths, child processes and progress bars."""
