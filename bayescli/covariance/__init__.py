"""Covariance operators of Gaussian noise and priors."""
