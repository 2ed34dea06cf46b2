"""Hints for an unknown key, type or function.

A similar name often denotes something else, as `lognormal` and `half_normal` or `arccos` and `arccosh` do. A term is
therefore suggested only for a known synonym or a one-letter typing error.
"""

import re
from collections.abc import Iterable

from bayescli.core.errors import format_list

# The names that other tools use for exactly the same thing.
_SYNONYMS = {
    "gaussian": "normal norm gauss multivariate_normal mvnormal",
    "student_t": "t student",
    "inverse_gamma": "inv_gamma",
    "lognormal": "lognorm lnorm",
    "laplace": "double_exponential",
    "total_variation": "tv",
    "smoothness": "tikhonov gmrf smooth",
    "convolution": "blur convolve",
    "ML": "mle",
    "std": "sigma sd stdev stddev scale",
    "scale": "sigma",
    "log_std": "sigma sdlog",
    "variance": "var",
    "covariance": "cov",
    "mean": "mu loc location",
    "location": "mu loc",
    "log_mean": "mu meanlog",
    "dof": "df nu",
    "length": "length_scale",
    "lower": "min minimum lb low",
    "upper": "max maximum ub high",
    "start": "init initial guess x0",
    "log": "ln",
    "abs": "absolute fabs",
    "conj": "conjugate",
    "expit": "sigmoid logistic",
    "arcsin": "asin",
    "arccos": "acos",
    "arctan": "atan",
    "arctan2": "atan2",
    "arcsinh": "asinh",
    "arctanh": "atanh",
}
# Each entry has the unsupported terms, the valid choices that identify where the hint applies, and the hint.
_EQUIVALENTS = (
    ("half_normal half_gaussian", "uniform", "Use a gaussian prior of mean 0, with `lower: 0` on the unknown."),
    ("half_cauchy", "uniform", "Use a cauchy prior, with `lower: 0` on the unknown."),
    ("half_student_t half_t", "uniform", "Use a student_t prior, with `lower: 0` on the unknown."),
    ("truncated_normal truncated_gaussian truncnorm", "uniform", "Use a gaussian prior, with bounds on the unknown."),
    (
        "log_uniform reciprocal jeffreys",
        "uniform",
        'For the density 1/x, use {type: energy, energy: "sum(log(x))"}, with positive bounds on the unknown x.',
    ),
    ("exponential expon", "uniform", "Use a gamma prior with `shape: 1` and the same rate."),
    ("chi_squared chi_square chi2", "uniform", "Use a gamma prior with half the dof as its shape, and `rate: 0.5`."),
    ("cauchy lorentzian", "poisson", "Use student_t noise with `dof: 1`."),
    ("deconvolution", "convolution", "The forward model of a deconvolution is `convolution`."),
    ("scale theta", "shape rate", "Give `rate`, which is 1 / scale."),
    ("mean median", "log_mean", "Give `log_mean`, the mean of the logarithm, which is the logarithm of the median."),
    ("std sd stdev stddev", "log_std", "Give `log_std`, the standard deviation of the logarithm."),
    ("std sd stdev stddev", "scale", "Give `scale`, which differs from the standard deviation."),
    ("mean", "location", "Give `location`, the centre of the density."),
    ("arccosh acosh", "arccos", "Write log(x + sqrt(x**2 - 1))."),
    ("exp2 power pow sqr", "sqrt", "Write a power with **, as in 2**x or x**2."),
    ("logit", "expit", "Write log(p / (1 - p))."),
    ("sinc", "sin", "Write where(x == 0, 1, sin(pi * x) / (pi * x))."),
    ("std var", "cumsum", "Write the variance as mean((x - mean(x))**2), and the std as its sqrt."),
    ("norm", "cumsum", "Write sqrt(sum(abs(x)**2))."),
    ("dot matmul", "cumsum", "Write a @ b."),
    ("cumprod", "cumsum", "For positive x, write exp(cumsum(log(x)))."),
    ("mod remainder", "cumsum", "Write a % b."),
)
# In a shorter term, one changed letter often gives another term, as in ode and pde, or fft and rfft.
_MIN_TYPO_LENGTH = 5
# This exceeds the number of terms of any one kind, so that all valid choices are listed.
_MAX_LISTED_TERMS = 100


def suggest_term(word: object, choices: Iterable[str], allow_typo: bool = True) -> str:
    """Return the hint for `word`, which is not among `choices`. If `allow_typo`, it may be a misspelt choice."""
    terms = list(choices)
    typed = _normalise(str(word))
    matches = [term for term in terms if typed in map(_normalise, [term, *_SYNONYMS.get(term, "").split()])]
    for names, required_terms, hint in _EQUIVALENTS:
        if not matches and typed in map(_normalise, names.split()) and set(required_terms.split()) <= set(terms):
            return hint
    if not matches and allow_typo:
        matches = [term for term in terms if _is_typo(typed, _normalise(term))]
    return (
        f"Did you mean '{matches[0]}'?"
        if len(matches) == 1
        else f"Choose from: {format_list(terms, _MAX_LISTED_TERMS)}."
    )


def _normalise(word: str) -> str:
    return re.sub(r"[-_ ]", "", word.casefold())


def _is_typo(typed: str, term: str) -> bool:
    """Return whether `typed` is `term` with two adjacent letters swapped, or one letter added, omitted or replaced."""
    if re.findall(r"\d", typed) != re.findall(r"\d", term):
        return False
    prefix_length = 0
    while prefix_length < min(len(typed), len(term)) and typed[prefix_length] == term[prefix_length]:
        prefix_length += 1
    typed_end = typed[prefix_length:]
    term_end = term[prefix_length:]
    if typed_end[:2] == term_end[1::-1] and typed_end[2:] == term_end[2:]:
        return True
    is_one_edit = typed_end[1:] in (term_end, term_end[1:]) or typed_end == term_end[1:]
    return is_one_edit and (len(term) >= _MIN_TYPO_LENGTH or set(typed) == set(term))
