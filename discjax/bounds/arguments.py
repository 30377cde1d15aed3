"""Specifications of the bounds' arguments, and the decorator that validates and broadcasts them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from discjax.core.devices import is_concrete
from discjax.core.linalg import Vector, mask_with_nan
from discjax.core.precision import (
    MAX_RELATIVE_ERROR,
    MIN_ACCURATE_MAGNITUDE,
    can_retry_in_float64,
    check_log_resolution,
    is_rounded,
    narrow_result,
    preserve_precision,
    require_float64,
    verify_in_float64,
)
from discjax.core.rows import are_valid_weights
from discjax.core.validation import ArrayLike, cast_array, choose_working_dtype, to_real_array
from discjax.multi_source.inputs import align_labels

# A computed divergence or gap whose true value is 0 can be this far below 0.
_MAX_NEGATIVE_ROUNDING = 1e-5
_MIN_NORMAL_FLOAT32 = 2.0**-126
_NUMBER_TYPES = (float, int)


class ArgumentSpec(NamedTuple):
    """The valid values of an argument, and its axes in one batch element."""

    is_valid: Callable[[Array], Array]
    axes: str = ""  # one letter per axis: k for sources, m and n for points, d for columns
    is_difference: bool = False  # whether a negative rounding error is replaced by 0
    sets_dtype: bool = True
    check_rounding: Callable[[str, Any], None] | None = None  # if relative accuracy is not enough

    def with_axes(self, axes: str) -> "ArgumentSpec":
        """Return the specification of an array of such values."""
        return self._replace(axes=axes)


def _check_distance_from_one(name: str, values: Any) -> None:
    """Require float64 if rounding would change ``values - 1``."""
    if type(values) is float and abs(values - 1) < 0.01:  # float32 resolves any other number
        values = np.asarray(values)
    if is_rounded(values) and values.dtype.kind == "f":
        with np.errstate(all="ignore"):
            errors = np.abs(values.astype(np.float32) - values)
            if (errors > MAX_RELATIVE_ERROR * np.abs(values - 1)).any():
                require_float64(f"float32 cannot resolve the distance of {name} from 1")


def make_exponent_spec(is_valid: Callable[[Array], Array]) -> ArgumentSpec:
    """Specify an exponent, which takes the dtype of the other arguments."""
    return ArgumentSpec(is_valid, sets_dtype=False, check_rounding=_check_distance_from_one)


NON_NEGATIVE = ArgumentSpec(lambda x: (x >= 0) & (x < jnp.inf))
POSITIVE = ArgumentSpec(lambda x: (x > 0) & (x < jnp.inf))
PROBABILITY = ArgumentSpec(lambda x: (x >= 0) & (x <= 1), check_rounding=_check_distance_from_one)
DIFFERENCE = ArgumentSpec(lambda x: x >= -_MAX_NEGATIVE_ROUNDING, is_difference=True)
AT_LEAST_ONE = make_exponent_spec(lambda x: (x >= 1) & (x < jnp.inf))
WEIGHTS = ArgumentSpec(are_valid_weights)

# A parameter name has the same specification in every bound that does not override it.
DEFAULT_SPECS = {
    "alpha": make_exponent_spec(lambda alpha: alpha > 1),
    "approximate_to_true": DIFFERENCE.with_axes("k"),
    "best_disagreement": NON_NEGATIVE,
    "best_target_loss": NON_NEGATIVE,
    "discrepancy": NON_NEGATIVE,
    "divergence": DIFFERENCE,
    "failure_probability": PROBABILITY._replace(is_valid=lambda x: (x > 0) & (x <= 1)),
    "feature_norm": NON_NEGATIVE,
    "holder": make_exponent_spec(lambda holder: holder >= 1),
    "label_discrepancy": NON_NEGATIVE,
    "label_losses": NON_NEGATIVE.with_axes("k"),
    "largest_shares": PROBABILITY._replace(axes="k", check_rounding=None),
    "max_loss": ArgumentSpec(lambda loss: loss >= 0),
    "power": AT_LEAST_ONE,
    "r": make_exponent_spec(lambda r: r > 0),
    "radius": POSITIVE,
    "regularization": POSITIVE,
    "rho": ArgumentSpec(lambda rho: rho > 0, check_rounding=_check_distance_from_one),
    "slack": DIFFERENCE,
    "source_loss": NON_NEGATIVE,
    "source_losses": NON_NEGATIVE.with_axes("k"),
    "source_size": AT_LEAST_ONE,
    "target_size": AT_LEAST_ONE,
    "true_to_approximate": DIFFERENCE.with_axes("k"),
    "weights": WEIGHTS.with_axes("k"),
}


def vectorize_bound[**Arguments, Result](
    support: str = "", **overrides: ArgumentSpec
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Turn a function of one batch element with valid values into a compiled public function.

    Parameters annotated as bool or int are static. Every other has its specification in
    `overrides` or else in `DEFAULT_SPECS`, and reaches the function as an array of the working
    dtype, or as None if that is its default. `support` is as for `align_labels`.
    """

    def decorate_bound(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)
        parameters = signature.parameters
        static_names = [name for name in parameters if parameters[name].annotation in (bool, int)]
        all_specs = DEFAULT_SPECS | overrides
        specs = {name: all_specs[name] for name in parameters if name not in static_names}
        optional_names = {name for name in specs if parameters[name].default is None}

        @functools.partial(jax.jit, static_argnames=["scalar_names", *static_names])
        def evaluate_batch(
            arrays: dict[str, Array], scalars: Vector, scalar_names: tuple[str, ...], **options: Any
        ) -> Result:
            arrays = arrays | {name: scalars[index] for index, name in enumerate(scalar_names)}
            return _map_over_batch(functools.partial(function, **options), arrays, specs)

        @functools.cache
        def get_defaults(positional_count: int, keywords: tuple[str, ...]) -> dict[str, Any]:
            """Bind a call pattern once, since binding is slow. A wrong one raises `TypeError`."""
            binding = signature.bind(*range(positional_count), **dict.fromkeys(keywords))
            binding.apply_defaults()
            return binding.arguments

        @preserve_precision
        @functools.wraps(function)
        def call_bound(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            defaults = get_defaults(len(args), tuple(kwargs))
            values = defaults | dict(zip(parameters, args, strict=False)) | kwargs
            options = {name: values[name] for name in static_names}
            given = {
                n: values[n] for n in specs if values[n] is not None or n not in optional_names
            }
            arrays, dtype = _validate_arguments(
                given, specs, support, bool(values.get("log_space"))
            )

            # A transfer to the device takes longer than the bound, so Python numbers share one.
            scalar_names = tuple(name for name, x in arrays.items() if type(x) in _NUMBER_TYPES)
            numbers = [arrays.pop(name) for name in scalar_names]

            def evaluate_in_dtype(dtype: np.dtype) -> Result:
                operands = {name: _cast_checking_subnormals(x, dtype) for name, x in arrays.items()}
                scalars = _pack_numbers(numbers, dtype)
                return evaluate_batch(operands, scalars, scalar_names, **options)

            result = evaluate_in_dtype(dtype)
            leaves = jax.tree.leaves(result)
            is_suspect = is_concrete(leaves) and any(map(_may_be_out_of_range, leaves))
            if is_suspect and can_retry_in_float64(leaves):
                verify_in_float64(result, evaluate_in_dtype)
            return narrow_result(result)

        return call_bound

    return decorate_bound


def _validate_arguments(
    values: dict[str, ArrayLike], specs: dict[str, ArgumentSpec], support: str, log_space: bool
) -> tuple[dict[str, Any], np.dtype]:
    """Return the values as arrays, and the working dtype. Python numbers are left unconverted."""
    values_with_axes = {name: (value, specs[name].axes) for name, value in values.items()}
    aligned = align_labels(values_with_axes, support=support, log_space=log_space)
    arrays = {
        name: value if type(value) in _NUMBER_TYPES else to_real_array(name, value)
        for name, value in zip(values, aligned, strict=True)
    }
    for name, array in arrays.items():
        if log_space and support in specs[name].axes:
            check_log_resolution(name, array)
        elif check_rounding := specs[name].check_rounding:
            check_rounding(name, array)
    strongly_typed = [
        arrays[name]
        for name, value in values.items()
        if specs[name].sets_dtype
        and type(value) not in _NUMBER_TYPES
        and not getattr(value, "weak_type", False)
    ]
    return arrays, choose_working_dtype(*strongly_typed)


def _cast_checking_subnormals(array: ArrayLike, dtype: np.dtype) -> ArrayLike:
    """Cast to `dtype`, and require float64 for a subnormal float32, which XLA would flush to 0."""
    should_check = isinstance(array, np.ndarray) and dtype == np.float32
    if should_check and ((array > 0) & (array < _MIN_NORMAL_FLOAT32)).any():
        require_float64("an argument underflows float32")
    return cast_array(array, dtype)


def _pack_numbers(numbers: list[float], dtype: np.dtype) -> np.ndarray:
    """Put Python numbers in one array, skipping the slow range checks if all are in range."""
    if all(x == 0 or _MIN_NORMAL_FLOAT32 < x < 1 / _MIN_NORMAL_FLOAT32 for x in numbers):
        return np.array(numbers, dtype)
    return _cast_checking_subnormals(np.array(numbers, float), dtype)


def _may_be_out_of_range(result: Array) -> bool:
    """Return whether an entry of `result` may have underflowed or overflowed."""
    values = np.asarray(result)
    if values.ndim == 0:
        return not MIN_ACCURATE_MAGNITUDE < values.item() < np.inf
    return not (values.min(initial=1) > MIN_ACCURATE_MAGNITUDE and values.max(initial=1) < np.inf)


def _map_over_batch[Result](
    function: Callable[..., Result], arrays: dict[str, Array], specs: dict[str, ArgumentSpec]
) -> Result:
    """Apply `function` to every batch element, giving NaN for an element with an invalid value."""

    def evaluate_element(element: dict[str, Array]) -> Result:
        checks = jnp.stack([jnp.all(specs[name].is_valid(x)) for name, x in element.items()])
        mask_output = functools.partial(mask_with_nan, checks.all())
        element = {
            name: jnp.where(x < 0, 0, x) if specs[name].is_difference else x
            for name, x in element.items()
        }
        return jax.tree.map(mask_output, function(**element))

    batch_shape = _broadcast_batch_shapes(arrays, specs)
    batch = {
        name: jnp.broadcast_to(x, batch_shape + x.shape[x.ndim - len(specs[name].axes) :])
        for name, x in arrays.items()
    }
    vectorized = evaluate_element
    for _ in batch_shape:
        vectorized = jax.vmap(vectorized)
    return vectorized(batch)


def _broadcast_batch_shapes(
    arrays: dict[str, Array], specs: dict[str, ArgumentSpec]
) -> tuple[int, ...]:
    """Return the broadcast shape of the leading axes. Inconsistent shapes raise `ValueError`."""
    shapes = ", ".join(f"{name} has shape {x.shape}" for name, x in arrays.items() if x.ndim)
    axis_sizes: dict[str, int] = {}
    batch_shapes = []
    for name, array in arrays.items():
        axes = specs[name].axes
        batch_rank, expected = array.ndim - len(axes), f"(..., {', '.join(axes)})"
        if batch_rank < 0 or 0 in array.shape[batch_rank:]:
            raise ValueError(f"{name} must have a non-empty shape {expected}, not {array.shape}")
        for axis, size in zip(axes, array.shape[batch_rank:], strict=True):
            if axis_sizes.setdefault(axis, size) != size:
                raise ValueError(f"{name} must have shape {expected}, but {axis} differs: {shapes}")
        batch_shapes.append(array.shape[:batch_rank])
    try:
        return np.broadcast_shapes(*batch_shapes)
    except ValueError:
        raise ValueError(f"the leading axes do not broadcast: {shapes}") from None
