"""The entry point of `python -m bayescli`."""

from bayescli.cli import main

main()
