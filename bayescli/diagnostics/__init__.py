"""Statistical diagnostics: of the convergence of chains, of calibration, and of the noise in blurred data."""
