"""The tests and corrections that make the intervals of MAP and ML describe the exact density."""
