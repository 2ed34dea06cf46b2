"""The scope of the requested core count."""

import threading
from concurrent.futures import ThreadPoolExecutor

from bayescli.parallel.threads import get_core_count, map_in_threads, override_core_count


def test_mapped_threads_inherit_the_core_count():
    with override_core_count(5):
        assert map_in_threads(lambda index: (index, get_core_count()), range(3)) == [(0, 5), (1, 5), (2, 5)]


def test_concurrent_overrides_are_independent():
    barrier = threading.Barrier(2)

    def read_core_count(core_count):
        with override_core_count(core_count):
            barrier.wait(60)
            observed_count = get_core_count()
            barrier.wait(60)
        return observed_count

    initial_count = get_core_count()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(read_core_count, [3, 7])) == [3, 7]
    assert get_core_count() == initial_count
