"""Conversion of a Gaussian, a mode or MCMC draws into an estimate with its checks."""
