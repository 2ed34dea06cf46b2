"""Stages that transform a problem before a method solves it, and map the estimate back."""
