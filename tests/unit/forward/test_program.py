"""`ProgramRunner`, which makes one call of a `command` model."""

import threading
import tracemalloc

import numpy as np
import pytest
from support.forward_models import write_script

from bayescli.forward.external import ModelCallError
from bayescli.forward.program import ProgramRunner

VERBOSE_SCRIPT = "#!/bin/sh\ntest -p /dev/stdout && head -c 50000000 /dev/zero && printf '\\nend'\nexit 1\n"


def test_captured_output_is_capped(workspace):
    runner = ProgramRunner([str(write_script(workspace, VERBOSE_SCRIPT))], workspace.directory, 600)
    tracemalloc.start()
    try:
        with pytest.raises(ModelCallError, match='end"'):
            runner.run(np.ones(1), threading.Event())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000
