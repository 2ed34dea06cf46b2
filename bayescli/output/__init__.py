"""Writing of a `Result` to its result directory, reading it back as `Results`, and exporting it to other formats."""
