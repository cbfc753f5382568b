"""The model families, one a file. A file in this folder is found by itself."""
