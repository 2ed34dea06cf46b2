"""NUTS in nutpie, with its default tuning, on all cores. Arguments: MODEL DRAW_COUNT UNKNOWN...

Hierarchical models are non-centred, as PyMC recommends.
"""

import sys

import numpy as np
import nutpie
import pymc as pm

model_name = sys.argv[1]
data = np.load("g.npy")
with pm.Model() as model:
    if model_name == "schools":
        mu = pm.Normal("mu", 0, 5)
        tau = pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=8))
        pm.Normal("g", theta, np.load("errors.npy"), observed=data)
    elif model_name == "regression":
        pm.Normal("g", np.load("X.npy") @ pm.Normal("b", 0, 5, shape=20), pm.HalfNormal("sigma", 2), observed=data)
    elif model_name == "total_variation":
        f = pm.Flat("f", shape=data.size, initval=data)
        pm.Potential("prior", -abs(f[1:] - f[:-1]).sum() / 0.03)
        pm.Normal("g", np.load("K.npy") @ f, 0.01, observed=data)
    else:
        f = pm.Deterministic("f", np.linalg.cholesky(np.load("prior.npy")) @ pm.Normal("z", shape=100))
        pm.Normal("g", pm.math.exp(f), 0.3, observed=data)
compiled = nutpie.compile_pymc_model(model)
trace = nutpie.sample(compiled, draws=int(sys.argv[2]), chains=4, seed=1, progress_bar=False, save_warmup=False)
np.savez("peer.npz", draws=np.dstack([trace.posterior[name].values for name in sys.argv[3:]]))
