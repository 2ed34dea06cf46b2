"""Draws from the prior of a stored result."""

import numpy as np
from support import make_covariance, make_gaussian
from support.workflow_specs import DENOISING_SPEC

from bayescli.output.stored_result import load_results
from bayescli.workflows.priors import draw_from_stored_prior


def test_stored_prior_is_sampled_without_the_input_files(workspace, rng):
    covariance = make_covariance(rng, 2)
    result = workspace.solve(
        DENOISING_SPEC | {"inputs": {"C": covariance}, "prior": make_gaussian(covariance="C", std="auto")}
    )
    for path in [*workspace.directory.glob("*.npy"), workspace.directory / "spec.yaml"]:
        path.unlink()
    draws, _ = draw_from_stored_prior(load_results(result.directory), 20_000)
    scale = result.summary["tuned"]["prior.std"]
    np.testing.assert_allclose(np.cov(draws["f"].T) / scale**2, covariance, atol=0.05 * covariance.max())
