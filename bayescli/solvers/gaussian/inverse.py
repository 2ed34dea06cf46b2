"""The interface of the inverse of a positive definite matrix, and the direct inverse of the data covariance."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import override

import numpy as np

from bayescli.core.arrays import EPSILON, Array
from bayescli.core.errors import SpecError
from bayescli.linalg.factor import InverseGramFactor, solve_least_squares
from bayescli.linalg.triangular import cholesky
from bayescli.result import Check
from bayescli.solvers.gaussian.data_model import DataSpaceOperators

# After a Cholesky factorisation, a variance has a relative error of about EPSILON times the signal-to-noise ratio
# summed over the data. Above the first ratio QR is preferred, and above the second a Cholesky factor fails its check.
_MAX_SAFE_SIGNAL_TO_NOISE = 1e9
_MAX_USABLE_SIGNAL_TO_NOISE = 1e13
# The largest number of elements in the square root of the data covariance that QR is applied to.
_MAX_QR_ELEMENTS = 2**25
# The relative error that is assumed for products with an inverted Cholesky factor.
_CHOLESKY_ERROR = 1e2 * EPSILON
# The number of matrix elements that a solve processes in one nanosecond.
_ELEMENTS_PER_NS = 15


class InverseOperator(ABC):
    """The inverse of a symmetric positive definite matrix, applied by a factorisation or by iteration."""

    name: str
    total_iteration_count = 0

    @property
    @abstractmethod
    def cost_ns(self) -> float:
        """The approximate cost of `solve` for one row."""

    @property
    @abstractmethod
    def log_determinant(self) -> float:
        """The log-determinant of the matrix itself, not of its inverse."""

    @abstractmethod
    def solve(self, rows: Array, tolerance: float = 0) -> Array:
        """Return `rows` times the inverse. A positive `tolerance` is the relative error that iteration may leave."""

    @abstractmethod
    def get_checks(self) -> list[Check]:
        """Return the checks on the accuracy of all solves so far."""


class FactorisedInverse(InverseOperator):
    """The inverse of the data covariance S = A G A' + N. The array `covariance`, which holds S, is overwritten.

    It uses a Cholesky factorisation, or QR of a square root of S if Cholesky would lose digits and that root is small.
    """

    def __init__(self, covariance: Array, operators: DataSpaceOperators) -> None:
        data_count = len(covariance)
        self._data_count = data_count
        self._signal_to_noise = float((covariance.diagonal() / operators.compute_noise_variances()).sum())
        can_use_qr = data_count * (data_count + operators.system.size) < _MAX_QR_ELEMENTS
        prefers_qr = can_use_qr and self._signal_to_noise > _MAX_SAFE_SIGNAL_TO_NOISE
        self._cholesky = None if prefers_qr else cholesky(covariance, overwrite=True)
        if self._cholesky:
            self.name = "Cholesky"
            self.relative_error = _CHOLESKY_ERROR
            self._log_determinant = 2 * self._cholesky.log_determinant
            self._is_accurate = self._signal_to_noise < _MAX_USABLE_SIGNAL_TO_NOISE
            return
        if not can_use_qr:
            raise SpecError(
                "the prior is too wide relative to the noise for double precision. Use a narrower prior.", "prior"
            )
        factor = _factorise_square_root(operators)
        self.name = factor.name
        self.relative_error = EPSILON * np.sqrt(factor.inflation)
        self.inverse_factor = factor.root
        self._log_determinant = factor.log_determinant
        self._is_accurate = factor.rank == data_count

    @property
    @override
    def cost_ns(self) -> float:
        return self._data_count**2 / _ELEMENTS_PER_NS

    @property
    @override
    def log_determinant(self) -> float:
        return self._log_determinant

    @cached_property
    def inverse_factor(self) -> Array:
        """A matrix R such that R.T @ R is inv(S). It takes over the memory of the Cholesky factor."""
        factor = self._cholesky
        assert factor
        self._cholesky = None
        return factor.invert_in_place()

    @override
    def solve(self, rows: Array, tolerance: float = 0) -> Array:
        if self._cholesky:
            return self._cholesky.solve(self._cholesky.solve(rows), transposed=True)
        return rows @ self.inverse_factor.T @ self.inverse_factor

    @override
    def get_checks(self) -> list[Check]:
        if self._is_accurate:
            return []
        message = (
            "the prior is too wide relative to the noise for double precision. "
            "Use a narrower prior, or `method: dense`."
        )
        return [Check("precision", False, message, {"signal_to_noise": self._signal_to_noise})]


def _factorise_square_root(operators: DataSpaceOperators) -> InverseGramFactor:
    """Factorise S = B B' through B = [A sqrt(G), sqrt(N)], which avoids squaring the condition number."""
    identity = np.eye(operators.system.data_count)
    blocks = [term.scale * operators.build_signal_root(term) for term in operators.system.priors]
    for term, data_slice in operators.observations:
        blocks.append(term.scale * term.covariance.colour_adjoint(identity[:, data_slice]))
    zero_rhs = np.zeros(sum(block.shape[1] for block in blocks))
    return solve_least_squares(np.column_stack([np.hstack(blocks).T, zero_rhs]))[0]
