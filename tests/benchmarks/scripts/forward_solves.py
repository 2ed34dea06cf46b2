"""The time of 1,000 forward solves of bayescli, extrapolated from 100, without set-up."""

import time
from pathlib import Path

import numpy as np

from bayescli.graph import Program
from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun

posterior = ProblemRun(Document.read(Path("spec.yaml"))).plans[0].task.posterior
program = Program([posterior.x], [posterior.predictions[0].node])
truth = np.load("truth.npy").ravel()
start_time = time.perf_counter()
for _ in range(100):
    program(truth)
np.savez("peer.npz", seconds=10 * (time.perf_counter() - start_time))
