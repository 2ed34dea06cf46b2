"""NUTS in NumPyro, with one chain on each core. Arguments: MODEL DRAW_COUNT UNKNOWN...

DRAW_COUNT is for each of four chains. The metric is dense where the unknowns are correlated.
"""

import os
import sys

import jax
import numpy as np
import numpyro
from numpyro import deterministic, sample
from numpyro.distributions import Exponential, HalfCauchy, HalfNormal, ImproperUniform, Normal, constraints
from numpyro.infer import MCMC, NUTS

chain_count = min(os.cpu_count(), 4)
numpyro.set_host_device_count(chain_count)
model_name = sys.argv[1]
data = np.load("g.npy")


def define_schools():
    """Define the non-centred eight schools model."""
    mu = sample("mu", Normal(0, 5))
    tau = sample("tau", HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("z", Normal().expand([8])))
    sample("g", Normal(theta, np.load("errors.npy")), obs=data)


def define_regression():
    """Define a linear regression with an unknown noise level."""
    coefficients = sample("b", Normal(0, 5).expand([20]))
    sample("g", Normal(np.load("X.npy") @ coefficients, sample("sigma", HalfNormal(2))), obs=data)


def define_field():
    """Define a non-centred Gaussian field that is observed through exp."""
    field = deterministic("f", np.linalg.cholesky(np.load("prior.npy")) @ sample("z", Normal().expand([100])))
    sample("g", Normal(jax.numpy.exp(field), 0.3), obs=data)


def define_image():
    """Define deblurring under an isotropic total variation prior."""
    matrix = np.load("K.npy")
    image = sample("f", ImproperUniform(constraints.real, (), (data.size,))).reshape(data.shape)
    vertical, horizontal = (
        jax.numpy.diff(image, axis=axis, append=image.take(np.array([63]), axis)) for axis in (0, 1)
    )
    numpyro.factor("prior", -jax.numpy.sqrt(vertical**2 + horizontal**2 + 1e-30).sum() / 0.1)
    sample("g", Normal(matrix @ image @ matrix.T, 0.02), obs=data)


def define_sparse_signal():
    """Define deconvolution under an exponential prior."""
    sample("g", Normal(np.load("K.npy") @ sample("f", Exponential(5).expand([data.size])), 0.01), obs=data)


MODELS = {
    "schools": define_schools,
    "regression": define_regression,
    "field": define_field,
    "image": define_image,
    "sparse_signal": define_sparse_signal,
}

sampler = MCMC(
    NUTS(MODELS[model_name], dense_mass=model_name in ("regression", "field")),
    num_warmup=300 if model_name == "image" else 1000,
    num_samples=4 * int(sys.argv[2]) // chain_count,
    num_chains=chain_count,
    progress_bar=False,
)
sampler.run(jax.random.PRNGKey(1))
samples = sampler.get_samples(group_by_chain=True)
np.savez("peer.npz", draws=np.dstack([np.asarray(samples[name], float) for name in sys.argv[3:]]))
