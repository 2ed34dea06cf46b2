"""A cheaper search for modes, for tests whose subject is a density and not the global search."""

from bayescli.inference.modes import multistart

START_COUNT = 3


def use_small_multistart(monkeypatch):
    """Descend from the first `START_COUNT` screened starts only, and skip the dense multistart that follows."""
    screen_starts = multistart.screen_starts
    monkeypatch.setattr(multistart, "screen_starts", lambda *arguments: screen_starts(*arguments)[:START_COUNT])
    monkeypatch.setattr(multistart, "run_dense_multistart", lambda objective, descent, *_: descent.points[:0])
