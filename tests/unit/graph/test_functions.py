"""Every formula function: its values against NumPy, and its derivatives against finite differences."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from scipy import special
from support.formulas import INPUTS, SCOPE, SMOOTH_FORMULAS, X
from support.graphs import estimate_transposed_jacobian

from bayescli.graph import Program, build_gradient, build_jvp, build_vjp, make_constant, make_variable, parse_formula
from bayescli.graph.functions import FUNCTIONS
from bayescli.graph.linear import reduce_sum

UNITARY_FFTS = {name: partial(getattr(np.fft, name), norm="ortho") for name in ("fft", "ifft", "fft2", "ifft2")}
NUMPY_NAMESPACE = {
    **vars(np.fft),
    **vars(np),
    **UNITARY_FFTS,
    **{name: getattr(special, name) for name in ("erf", "erfc", "expit")},
    "lstsq": lambda a, b: np.linalg.lstsq(a, b)[0],
}
UNARY_FUNCTIONS = (
    "exp expm1 log log1p log2 log10 sqrt square sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh "
    "erf erfc expit abs sign floor ceil sum mean prod max min diff cumsum ravel transpose flip fftshift ifftshift"
)
# The unknowns are f, a 2 x 3 array, and the scalar a. Their elements are between 0.1 and 0.9.
FORMULAS = [
    *(f"{name}(f * a)" for name in UNARY_FUNCTIONS.split()),
    *(f"{name}(f, t * a)" for name in ("minimum", "maximum", "arctan2", "logaddexp", "hypot")),
    *(f"{name}(f, axis={axis}) * a" for name in ("sum", "mean", "prod", "max", "cumsum", "diff") for axis in (0, -1)),
    *(f"real({name}(f * a) * (1 + 2j))" for name in UNITARY_FFTS),
    "f**2 - f**3 / a + f**4 + f**-1.5 + a**f + 2**a + f**0 + f**1",
    "-f + (+a) % 0.3 + f // 0.25",
    "A @ f @ t + transpose(f) @ f[:, 0] @ t",
    "f[0] @ transpose(f) @ f",
    "stack([f, a * f]) @ transpose(f)",
    "f[::-1, 1:][..., None] * f[0, 0] + f[None, -1, :2, None]",
    "f[rows] * f[rows, [0, 0, 2]] + sum(f[0][t > 0.3])",
    "where((f > 0.5) & ~(t < 0.2), f**2, a) + (0.2 < f[0, 0] < a) + ((f <= a) | (t == 0.5))",
    "lstsq(A, A @ f + a)",
    "take(f, rows, axis=1) * take(f * a, [5, -1, 0])",
    "clip(f, 0.3, a + 0.3)",
    "outer(f, f[0]) + reshape(f, (-1, 1))",
    "concatenate([f, a * f[:, :1]], axis=1) + stack([f[0, 0], a, 1, 2])",
    "stack([f[0], t], axis=1) * a",
    "roll(f, 1, axis=1) * diag(f[0])[:2] + diag(f)[0]",
    "diff(f[0], 2) * a + transpose(stack([f, f]), (1, 2, 0))",
    "interp(f, t, t**2) + interp(t * 1.2, t, f[0]) + interp(a, t, f[1])",
    "abs(1 / (a + 1j * f)) + angle(f + 1j * a) + imag(conj(exp(1j * f)) * a)",
    "abs((A * 1j + 1) @ (f + 1j * a))",
    "a * (linspace(0, 1, 3) + geomspace(1, 8, 3) + arange(3) + zeros(3) + ones((2, 3)) @ eye(3)) * len(t) * pi",
]


def evaluate_with_numpy(text, point):
    unknowns = {"f": point[:6].reshape(2, 3), "a": point[6]}
    return np.asarray(eval(text, dict(NUMPY_NAMESPACE), INPUTS | unknowns), float)


def assert_matches_numpy(text, points):
    """Assert that the values, Jacobians, adjoint products and a Hessian of the formula `text` are correct."""
    node = parse_formula(text, SCOPE)
    evaluate_expected = partial(evaluate_with_numpy, text)
    (values,) = Program([X], [node])(points)
    np.testing.assert_allclose(values, [evaluate_expected(point) for point in points], rtol=1e-11, atol=1e-12)

    direction = make_variable(X.shape)
    (jacobians,) = Program([X, direction], [build_jvp(node, X, direction)])(points[:, None], np.eye(X.size))
    for point, jacobian in zip(points, jacobians, strict=True):
        expected = estimate_transposed_jacobian(evaluate_expected, point)
        np.testing.assert_allclose(jacobian, expected, rtol=1e-5, atol=1e-6)

    cotangent = np.random.default_rng(1).normal(size=node.shape)
    (vjps,) = Program([X], [build_vjp(node, X, make_constant(cotangent))])(points)
    np.testing.assert_allclose(vjps, np.tensordot(jacobians, cotangent, node.ndim), rtol=1e-9, atol=1e-10)

    gradient = build_gradient(reduce_sum(node**2 * cotangent), X)
    gradient_program = Program([X], [gradient])
    (hessian,) = Program([X, direction], [build_jvp(gradient, X, direction)])(points[0], np.eye(X.size))
    expected = estimate_transposed_jacobian(lambda point: gradient_program(point)[0], points[0])
    np.testing.assert_allclose(hessian, expected, rtol=1e-5, atol=1e-6 * (1 + abs(expected).max()))


@pytest.mark.parametrize("text", FORMULAS)
def test_values_and_derivatives_match_numpy(text, rng):
    assert_matches_numpy(text, rng.uniform(0.1, 0.9, (3, X.size)))


def test_every_function_appears_in_a_formula():
    assert {name for name in FUNCTIONS if not any(f"{name}(" in text for text in FORMULAS)} == set()


@given(SMOOTH_FORMULAS)
def test_random_composition_has_exact_derivatives(text):
    assert_matches_numpy(text, np.random.default_rng(3).uniform(0.1, 0.9, (2, X.size)))
