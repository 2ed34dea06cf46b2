"""CM and MCMC estimates from Markov chains.

`candidates` lists the applicable samplers, `initialisation` approximates the posterior at its modes, `selection` races
the candidates through warm-up, and `estimate` samples with the winner.
"""
