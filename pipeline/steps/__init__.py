"""The built-in steps, one a file and named as the file. Steps never import each other."""
