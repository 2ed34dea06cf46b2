"""Fixtures and settings that all tests share."""

import numpy as np
import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support import Workspace  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A temporary working directory, in which an unexpected exception keeps its traceback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BAYES_DEBUG", "1")
    return Workspace(tmp_path)


@pytest.fixture
def rng():
    """A random generator with a fixed seed."""
    return np.random.default_rng(2718)
