"""The two-dimensional density by nutpie, with its default tuning, on all cores. Argument: DRAW_COUNT."""

import sys

import numpy as np
import nutpie
import pymc as pm

with pm.Model() as model:
    f = pm.Flat("f", shape=2)
    pm.Potential("energy", -10 * (f[0] ** 2 - f[1]) ** 2 - (f[1] - 1 / 4) ** 4)
compiled = nutpie.compile_pymc_model(model)
trace = nutpie.sample(compiled, draws=int(sys.argv[1]), chains=4, seed=1, progress_bar=False, save_warmup=False)
np.savez("peer.npz", draws=trace.posterior["f"].values)
