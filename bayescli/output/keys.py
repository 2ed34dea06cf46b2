"""The naming scheme for the arrays of estimates.npz."""


def format_marginal_key(quantity: str, estimator: str, field_name: str) -> str:
    """Return the key of a field of `Marginal`, such as `f_CM` for the value and `f_CM_std` for the std."""
    return f"{quantity}_{estimator}" if field_name == "value" else f"{quantity}_{estimator}_{field_name}"
