"""A likelihood that implements only the required methods, to test what the interfaces guarantee to a new one."""

from dataclasses import dataclass

import numpy as np

from bayescli.distributions.distribution import Distribution
from bayescli.distributions.potentials import Potential
from bayescli.distributions.terms import EnergyTerm
from bayescli.graph.elementwise import logaddexp
from bayescli.graph.linear import reduce_sum


@dataclass(eq=False)
class BernoulliPotential(Potential):
    """The negative log-likelihood of the binary `outcomes`, whose log-odds are the argument."""

    outcomes: np.ndarray

    def build_energy(self):
        """Return the sum of log(1 + exp(v)) - outcome * v."""
        return reduce_sum(logaddexp(0, self.argument) - self.outcomes * self.argument)


class Bernoulli(Distribution):
    """Binary data whose log-odds are the prediction."""

    embeds_data = True

    def build_term(self, context, target):
        """Return the term of the potential for the observed data."""
        potential = BernoulliPotential(target.build_vector(target.prediction), target.get_observed_data())
        return EnergyTerm.from_potential(potential)
