"""The `predict` block: each forward model rebuilt with some inputs replaced, with and without new noise."""

from bayescli.core.errors import KeyPath, SpecError, attach_key, format_key_path, suggest_name
from bayescli.graph.linear import reshape, unflatten
from bayescli.problem import Problem, Quantity
from bayescli.result import Note, NoteCode
from bayescli.spec.observations import build_noise_target
from bayescli.spec.quantities import build_quantity
from bayescli.spec.schema import ObservationSettings, Spec
from bayescli.spec.scope import Scope


def add_predictions(problem: Problem, spec: Spec, scope: Scope) -> None:
    """Add the derived quantities `predict` and `predict_data` of each observation to `problem`.

    `predict_data` has the posterior predictive distribution. If new noise cannot be drawn, a note replaces it.
    """
    if spec.predict is None:
        return
    if not problem.observations:
        raise SpecError("there is no forward model to predict with. Use `derived`.", "predict")
    new_scope, dependencies = _replace_inputs(spec, scope)
    for index, (key, settings) in enumerate(spec.keyed_observations):
        suffix = f"_{index}" if spec.observations else ""
        if spec.predict:
            prediction = _rebuild_prediction(settings, key, new_scope)
        else:
            prediction = problem.observations[index].prediction
        problem.derived[f"predict{suffix}"] = prediction
        try:
            problem.derived[f"predict_data{suffix}"] = _build_new_measurement(prediction, settings, key, new_scope)
        except SpecError as error:
            error_key = format_key_path((*key, "noise", *error.key))
            message = f"predict_data{suffix} is left out, because of {error_key}: {error.message}"
            problem.notes.append(Note(NoteCode.PREDICTION_OMITTED, message))

    used_names = set(new_scope.used_inputs)
    for name in reversed(dependencies):
        if name in used_names:
            used_names |= dependencies[name]
    for name in spec.predict:
        if name not in used_names:
            raise SpecError(
                f"neither the model nor the noise uses '{name}', so this would change nothing. Use it there by name.",
                "predict",
                name,
            )


def _replace_inputs(spec: Spec, scope: Scope) -> tuple[Scope, dict[str, set[str]]]:
    """Return a scope with the inputs under `predict` replaced and the rest reloaded, and the inputs each uses."""
    assert spec.predict is not None
    for name in spec.predict:
        if name not in spec.inputs:
            hint = suggest_name(name, spec.inputs, "Define the value that is to change under `inputs`.")
            raise SpecError(f"'{name}' is not an input. {hint}", "predict", name)
    new_scope = scope.without_inputs()
    dependencies = {}
    for name, source in spec.inputs.items():
        with attach_key("predict", name):
            if name in spec.predict:
                new_scope.replace_input(name, spec.predict[name], scope)
            else:
                new_scope.add_input(name, source)
        dependencies[name] = set(new_scope.used_inputs)
        new_scope.used_inputs.clear()
    return new_scope, dependencies


def _rebuild_prediction(settings: ObservationSettings, key: KeyPath, scope: Scope) -> Quantity:
    try:
        prediction = build_quantity(settings.forward.build_prediction(scope, None))
        if prediction.missing_mask is not None and prediction.missing_mask.all():
            raise SpecError("a missing value (NaN) in an input reaches every element. Fill in that value.")
    except SpecError as error:
        error_key = format_key_path((*key, "forward", *error.key))
        raise SpecError(f"with these inputs, {error_key} is invalid: {error.message}", "predict") from None
    return prediction


def _build_new_measurement(prediction: Quantity, settings: ObservationSettings, key: KeyPath, scope: Scope) -> Quantity:
    """Return the centre of a new measurement of `prediction`, with the noise to add to it."""
    if settings.approximation_error:
        raise SpecError("the approximation error is known only where there are data.")
    target = build_noise_target(settings, prediction)
    try:
        term = settings.noise.build_term(scope, target)
    except SpecError as error:
        error.message += " To predict new data, make that setting an input and replace it under `predict`."
        raise
    assert term
    term.key = (*key, "noise")
    noise = settings.noise.build_noise_model(term, target.node, scope.order)
    if noise.length:
        raise SpecError("new noise cannot be drawn from a kernel of unknown length.")
    centre = prediction.node
    if noise.shift.value is None or noise.shift.value.any():
        shift = reshape(unflatten(noise.shift, target.node.shape, noise.order), centre.shape)
        centre = shift if noise.shift_includes_prediction else centre + shift
    return Quantity(centre, prediction.missing_mask, noise, prediction.is_complex)
