"""The HTML report of a result. The page is self-contained and runs no script, and its figures can be saved as files.

`page` assembles the sections. `estimates`, `problems`, `fits`, `draws`, `chains` and `provenance` each build one
section as a list of `elements`, from the `quantities` of the result and with the primitives in `plotting`.
"""
