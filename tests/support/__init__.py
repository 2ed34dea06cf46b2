"""Helpers that tests share. The most common ones are exported here."""

from support.assertions import assert_close, assert_moments
from support.processes import is_running, wait_until
from support.specs import (
    POINT_MAP,
    UNCORRECTED_MAP,
    make_covariance,
    make_energy,
    make_formula_model,
    make_gaussian,
    make_matrix_model,
)
from support.workspace import ROOT, CommandResult, Workspace, build_model_evaluator

__all__ = [
    "POINT_MAP",
    "ROOT",
    "UNCORRECTED_MAP",
    "CommandResult",
    "Workspace",
    "assert_close",
    "assert_moments",
    "build_model_evaluator",
    "is_running",
    "make_covariance",
    "make_energy",
    "make_formula_model",
    "make_gaussian",
    "make_matrix_model",
    "wait_until",
]
