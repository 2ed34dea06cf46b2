"""Parsing and validation of a YAML spec, and construction of the `Problem` that it describes."""
