"""The workflows behind the commands and the Python API: single solves, batches and simulation studies."""
