"""Reference draws for a smooth unimodal field, from a sampler that shares only the density with the product."""

import numpy as np

from bayescli.spec.document import Document
from bayescli.workflows.run import ProblemRun

CHAIN_COUNT = 4
# The step is tuned to this acceptance rate during this many transitions, which are discarded.
TARGET_ACCEPTANCE_RATE = 0.75
WARMUP_COUNT = 40


@np.errstate(all="ignore")
def draw_reference_chains(spec, mode, draw_count):
    """Return draws shaped (chain, draw, element), by split HMC about the Gauss-Newton Gaussian at `mode`."""
    task = ProblemRun(Document.from_mapping(spec | {"estimator": "MAP"})).plans[0].task
    objective = task.with_joint_posterior("none").posterior.objective
    root = np.linalg.inv(np.linalg.cholesky(objective.compute_hessians(mode[None], exact=False)[0]))
    rng = np.random.default_rng(0)

    def evaluate(white):
        energies, gradients = objective.evaluate_with_gradients(mode + white @ root)
        return energies, np.nan_to_num(gradients @ root.T - white, posinf=0, neginf=0)

    white = np.zeros((CHAIN_COUNT, mode.size))
    energies, forces = evaluate(white)
    max_angle = 0.15
    draws = []
    for index in range(WARMUP_COUNT + draw_count):
        duration = np.pi / 2 * rng.uniform(0.8, 1.2)
        # An occasional short step lets a chain leave a region where the typical one is unstable.
        step_count = int(np.ceil(duration / max_angle * (1 if rng.random() < 0.9 else 2.5)))
        angle = duration / step_count
        momenta = rng.standard_normal(white.shape)
        initial_hamiltonians = energies + np.sum(momenta**2, axis=1) / 2
        proposal, proposed_forces = white, forces
        for _ in range(step_count):
            momenta = momenta - angle / 2 * proposed_forces
            proposal, momenta = np.cos(angle) * np.array([proposal, momenta]) + np.sin(angle) * np.array(
                [momenta, -proposal]
            )
            proposed_energies, proposed_forces = evaluate(proposal)
            momenta -= angle / 2 * proposed_forces
        errors = np.nan_to_num(proposed_energies + np.sum(momenta**2, axis=1) / 2 - initial_hamiltonians, nan=np.inf)
        is_accepted = errors < rng.standard_exponential(CHAIN_COUNT)
        white = np.where(is_accepted[:, None], proposal, white)
        forces = np.where(is_accepted[:, None], proposed_forces, forces)
        energies = np.where(is_accepted, proposed_energies, energies)
        if index < WARMUP_COUNT:
            rate = np.exp(-np.maximum(errors, 0)).mean()
            max_angle = min(max_angle * np.exp((rate - TARGET_ACCEPTANCE_RATE) * 2 / np.sqrt(index + 4)), 1)
        else:
            draws.append(mode + white @ root)
    return np.stack(draws, axis=1)
