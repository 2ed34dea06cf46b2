"""Integration of ordinary differential equations, for a batch of parameter vectors at once."""
