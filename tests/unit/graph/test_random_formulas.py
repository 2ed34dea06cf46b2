"""The values and derivatives of random formulas against NumPy, with masks and indices from each kind of input."""

import json
import os
from functools import partial

import h5py
import numpy as np
import pytest
from scipy import io, special

from bayescli.core.errors import SpecError
from bayescli.files import FileStore
from bayescli.graph import Program, build_jvp, build_vjp, make_constant, make_variable
from bayescli.graph.linear import index, reshape
from bayescli.settings import validate_array_source
from bayescli.spec.scope import Scope

FORMULA_COUNT = int(os.environ.get("FORMULA_COUNT", "300"))
TIMES = np.array([0.15, 0.45, 0.6, 0.85])
ARRAYS = {
    "t": TIMES,
    "B": np.arange(12.0).reshape(3, 4) / 7 - 0.8,
    "m_npy": np.array([True, False, True, True]),
    "m_npz": np.array([False, True, True]),
    "m_mat": np.array([False, True, False, True]),
    "m_h5": np.arange(12).reshape(3, 4) % 3 > 0,
    "m_json": np.array([True, True, False]),
    "m_list": np.array([False, False, True, True]),
    "m_formula": TIMES > 0.3,
    "i_npy": np.array([2, -1, 0, 2]),
    "i_csv": np.array([2, 0, 1]),
}
MASKS = [name for name in ARRAYS if name.startswith("m_")]
LEAVES = [*("f", "f", "f[1]", "f[1]", "f[:, 0]", "a", "a", "t", "B", "0.7", "-1.3", "2"), *MASKS]
INDICES = [
    *MASKS,
    *("i_npy", "i_csv", "-1", "0", "1:", "::-1", ":-1:2", "None", "...", "[1, 0]", "~m_mat", "m_npy & m_list"),
    *("m_npy * m_mat", "flip(m_npy)", "m_h5[0]", "t < 0.5", "[True, False, True]", "where(m_npy, m_mat, m_list)"),
    *("maximum(m_mat, m_list)", "concatenate([m_npz, [True]])", "max(m_h5, axis=0)", "i_npy % 3", "i_csv - 1"),
]
UNARY_FUNCTIONS = (
    "sin cos tanh arctan arcsinh exp expm1 erf expit abs square floor sign log sqrt log1p arcsin ravel transpose"
)
OPERATORS = "+ + - * * / @ % // ** < >= == != & |"
BINARY_FUNCTIONS = "minimum maximum hypot arctan2 logaddexp outer"
REDUCTIONS = "sum mean prod max min cumsum diff flip"
TEMPLATES = [
    *(f"{name}({{0}})" for name in f"{UNARY_FUNCTIONS} {REDUCTIONS} diag".split()),
    *(f"({{0}} {symbol} {{1}})" for symbol in OPERATORS.split()),
    *(f"{name}({{0}}, {{1}})" for name in BINARY_FUNCTIONS.split()),
    *(f"{name}({{0}}, axis={{axis}})" for name in REDUCTIONS.split()),
    *(f"{name}([{{0}}, {{1}}], axis={{axis}})" for name in ("stack", "concatenate")),
    *["{0}[{i}]", "{0}[{i}, {j}]", "{0}[..., {i}]"] * 6,
    *("(-{0}**2)", "({0}**3)", "(abs({0})**0.5)", "({0} - {1} * {2} / 3)", "where({0} > {1}, {2}, {0})"),
    *("where(log({0}) < -0.5, {1}, {2})", "clip({0}, {1}, {2})", "roll({0}, -1, axis={axis})", "reshape({0}, (-1, 2))"),
    *("take({0}, i_csv, axis={axis})", "interp({0}, t, {1})", "abs({0} + 1j * {1})", "real(exp(1j * {0}) * {1})"),
]
# NumPy accepts these, and formulas reject them: saturating arithmetic on masks, bitwise operations on integers, and an
# axis of a scalar.
ALLOWED_ERRORS = ("Boolean values is ambiguous", "operator needs masks", "for array of dimension 0")
NUMPY_NAMESPACE = vars(np) | {"erf": special.erf, "expit": special.expit}
STEP = 1e-6


@pytest.fixture
def scope(tmp_path):
    for name in ("m_npy", "i_npy", "B"):
        np.save(tmp_path / f"{name}.npy", ARRAYS[name])
    np.savez(tmp_path / "m.npz", mask=ARRAYS["m_npz"])
    io.savemat(tmp_path / "m.mat", {"mask": ARRAYS["m_mat"]})
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["mask"] = ARRAYS["m_h5"]
    (tmp_path / "m.json").write_text(json.dumps(ARRAYS["m_json"].tolist()))
    np.savetxt(tmp_path / "i.csv", ARRAYS["i_csv"], "%d")
    sources = {name: f"{name}.npy" for name in ("m_npy", "i_npy", "B")}
    sources |= {f"m_{suffix}": f"m.{suffix}" for suffix in ("npz", "mat", "h5", "json")}
    sources |= {"i_csv": "i.csv", "t": TIMES.tolist(), "m_list": ARRAYS["m_list"].tolist()}
    scope = Scope(FileStore(tmp_path), None)
    for name, source in (sources | {"m_formula": {"formula": "t > 0.3"}}).items():
        scope.add_input(name, validate_array_source(source))
    return scope


def evaluate_with_numpy(text, point):
    return np.asarray(eval(text, NUMPY_NAMESPACE | ARRAYS | {"f": point[:12].reshape(3, 4), "a": point[12]}))


def generate_formula(rng, depth, point):
    """Return a formula that NumPy evaluates to a nonempty array of double precision, integers or Booleans."""
    if not depth:
        return str(rng.choice(LEAVES))
    operands = [generate_formula(rng, rng.integers(depth) if position else depth - 1, point) for position in range(3)]
    while True:
        first_index, second_index = rng.choice(INDICES, 2)
        template = rng.choice(TEMPLATES)
        text = template.format(
            *(f"({operand})" for operand in operands), i=first_index, j=second_index, axis=rng.integers(-1, 2)
        )
        try:
            value = evaluate_with_numpy(text, point)
        except ValueError, TypeError, IndexError, ArithmeticError:
            continue
        # A sum of written comparisons counts, as the manual states, where NumPy takes the logical or.
        if template == "({0} + {1})" and value.dtype == bool and set(text) & set("<>="):
            continue
        # Integers differ from floating point only by overflow and division by zero, whose results are undefined.
        divides_integers = value.dtype.kind == "i" and ("//" in text or "%" in text)
        if value.dtype in (float, int, bool) and value.size and np.isfinite(value).all() and not divides_integers:
            return text


def compute_difference(function, point, direction):
    """Return the central difference, with NaN wherever a nonsmooth point, a jump or rounding makes it unreliable."""
    backward, centre, forward = (1.0 * function(point + sign * STEP * direction) for sign in (-1, 0, 1))
    is_smooth = abs(forward - 2 * centre + backward) <= 1e-4 * abs(forward - backward) + 1e-15 * abs(centre)
    return np.where(is_smooth & (abs(centre) < 1e3), (forward - backward) / (2 * STEP), np.nan)


def assert_matches_numpy(node, vector, text, point, rng):
    expected = evaluate_with_numpy(text, point)
    assert node.shape == expected.shape
    assert (node.kind == "mask") == (expected.dtype == bool)
    np.testing.assert_allclose(
        Program([vector], [node])(np.array([point, point]))[0][1], expected, rtol=1e-8, atol=1e-10
    )
    direction = rng.normal(size=13)
    difference = compute_difference(partial(evaluate_with_numpy, text), point, direction)
    is_reliable = np.isfinite(difference)
    cotangent = np.where(is_reliable, rng.normal(size=node.shape), 0)
    outputs = [build_jvp(node, vector, make_constant(direction)), build_vjp(node, vector, make_constant(cotangent))]
    tangent, vjp = Program([vector], outputs)(point)
    np.testing.assert_allclose(tangent[is_reliable], difference[is_reliable], rtol=1e-4, atol=1e-5)
    assert vjp @ direction == pytest.approx(np.sum((cotangent * tangent)[is_reliable]), rel=1e-7, abs=1e-7)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@np.errstate(all="ignore")
def test_random_formulas_match_numpy(scope):
    vector = make_variable((13,))
    scope.unknowns |= {"f": reshape(index(vector, (slice(12),)), (3, 4)), "a": index(vector, (12,))}
    failures = []
    for seed in range(FORMULA_COUNT):
        rng = np.random.default_rng(seed)
        point = rng.uniform(0.1, 0.9, 13)
        text = generate_formula(rng, 1 + seed % 4, point)
        try:
            assert_matches_numpy(scope.parse_formula(text), vector, text, point, rng)
        except SpecError as error:
            if not any(cause in error.message for cause in ALLOWED_ERRORS):
                failures.append(f"{text}: {error}")
        except AssertionError as error:
            failures.append(f"{text}: {' '.join(str(error).split())[:120]}")
    assert not failures, "\n".join(sorted(failures, key=len)[:20])
