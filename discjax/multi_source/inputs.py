"""Conversion of the multi-source arguments: labels, log-densities, masses and solver options."""

import math
from collections import defaultdict
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from discjax.core.frames import (
    check_same_rows,
    describe_difference,
    get_column_names,
    get_index,
    is_missing,
    is_positional,
)
from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    RowMask,
    RowVector,
    Scalar,
    floor_to_power_of_two,
)
from discjax.core.log_space import WeightedValues, log_or_minus_infinity
from discjax.core.precision import (
    can_retry_in_float64,
    check_log_resolution,
    require_float64,
)
from discjax.core.rows import are_valid_weights, normalize_weights
from discjax.core.status import Checks, Conditions, SolverResult, Status, raise_or_warn_on_status
from discjax.core.validation import (
    ArrayLike,
    cast_array,
    choose_working_dtype,
    make_option_checks,
    to_real_array,
    validate_max_steps,
    validate_optional_shape,
    validate_shape,
)

type SourceVector = Float[Array, " source"]
type SourceMask = Bool[Array, " source"]
type SourceMatrix = Float[Array, "source source"]
type RowsBySources = Float[Array, "row source"]  # the layout of the arguments
type SourcesByRows = Float[Array, "source row"]  # the solvers' layout: loops over rows vectorize

INVALID_SAMPLE_WEIGHTS_MESSAGE = "sample_weights must be finite, non-negative and not all zero"
DOMINANT_MASS = 0.75  # at most one normalized mass exceeds this, even after rounding
_DEFAULT_MAX_STEPS = 1000
_MAX_SOURCE_COUNT = 10_000  # each solver step factors a square matrix of this size


class Distribution(NamedTuple):
    """Normalized masses on finitely many points, and their logarithms."""

    mass: RowVector
    log_mass: RowVector
    support_mask: RowMask
    is_valid: BoolScalar

    @classmethod
    def from_values(cls, values: RowVector, log_space: bool = False) -> "Distribution":
        """Normalize probabilities or counts, or their logarithms if `log_space` is set."""
        if not log_space:
            scale = floor_to_power_of_two(jnp.max(values))
            total = jnp.sum(values / scale)
            mass = values / scale / total
            # A mass that underflows in the normalization still has a finite logarithm.
            is_normal = mass >= jnp.finfo(mass.dtype).tiny
            log_mass = log_or_minus_infinity(jnp.where(is_normal, mass, values))
            log_mass -= jnp.where(is_normal, 0, jnp.log(scale) + log_or_minus_infinity(total))
            return cls(mass, log_mass, values > 0, are_valid_weights(values))
        shifted = values - lax.stop_gradient(jnp.max(values))
        powers = jnp.exp(shifted)
        total = jnp.sum(powers)
        is_valid = are_valid_logs(values) & jnp.any(values > -jnp.inf)
        return cls(powers / total, shifted - jnp.log(total), values > -jnp.inf, is_valid)

    @classmethod
    def from_sample_weights(cls, weights: RowVector | None, like: RowVector) -> "Distribution":
        """Normalize `weights`. None gives uniform masses with the shape and dtype of `like`."""
        if weights is not None:
            return cls.from_values(weights)
        mass = jnp.full_like(like, 1 / len(like))
        log_mass = jnp.full_like(like, -math.log(len(like)))
        return cls(mass, log_mass, jnp.ones(len(like), bool), jnp.bool_(True))

    def refine_dominant_mass(self) -> "Distribution":
        """Recompute the logarithm of a mass near 1 accurately, from the sum of the other masses."""
        is_dominant = self.mass > DOMINANT_MASS
        remainder = jnp.sum(self.mass, where=~is_dominant & jnp.any(is_dominant))
        return self._replace(log_mass=jnp.where(is_dominant, jnp.log1p(-remainder), self.log_mass))

    def attach_values(self, values: RowVector) -> WeightedValues:
        """Pair the masses with `values`, as the terms of an exponential mean."""
        return WeightedValues(self.mass, self.log_mass, values)


class SolverOptions(NamedTuple):
    """The traced options that the mixture fits and the robust fit share."""

    init: SourceVector | None
    tolerance: Scalar
    max_steps: IntScalar

    def make_checks(self, source_mask: SourceMask, tolerance_name: str) -> Conditions:
        """Return the conditions on the values of these options and of `source_mask`."""
        tolerance = {tolerance_name: self.tolerance}
        conditions = {"source_mask must keep at least one source": jnp.any(source_mask)}
        return conditions | make_option_checks(self.max_steps, self.init, source_mask, **tolerance)


def validate_solver_options(
    sources: ArrayLike, init: ArrayLike, max_steps: ArrayLike, **tolerance: ArrayLike
) -> SolverOptions:
    """Convert `init`, `max_steps` and one named tolerance, for a fit on the table `sources`."""
    if sources.shape[1] > _MAX_SOURCE_COUNT:
        raise ValueError(
            f"the limit is {_MAX_SOURCE_COUNT} sources, one per column, but the table has shape "
            f"{sources.shape}. Transpose a table that has a row per source"
        )
    ((name, value),) = tolerance.items()
    return SolverOptions(
        validate_optional_shape("init", init, sources.shape[1:], sources.dtype),
        validate_shape(name, value, (), sources.dtype),
        validate_max_steps(max_steps, _DEFAULT_MAX_STEPS),
    )


def normalize_unmasked(weights: SourceVector, source_mask: SourceMask) -> SourceVector:
    """Set the weights outside `source_mask` to 0, and normalize the others."""
    return normalize_weights(jnp.where(source_mask, weights, 0))


def are_valid_logs(logs: Float[Array, "..."]) -> BoolScalar:
    """Return whether `logs` can be log-densities: no entry is NaN or +inf."""
    return jnp.all(logs < jnp.inf)


def validate_log_arrays(**values: ArrayLike) -> list[Any]:
    """Convert the named log-densities to arrays of one working dtype."""
    arrays = [to_log_array(name, value) for name, value in values.items()]
    dtype = choose_working_dtype(*arrays)
    return [cast_array(array, dtype, allow_underflow=True) for array in arrays]


def to_log_array(name: str, value: ArrayLike) -> ArrayLike:
    """Convert log-densities to a real array, and check that float32 can resolve them."""
    logs = to_real_array(name, value)
    check_log_resolution(name, logs)
    return logs


def retry_or_report_status(
    name: str,
    result: SolverResult,
    checks: Checks,
    retry_statuses: tuple[Status, ...] = (Status.STALLED,),
) -> None:
    """Restart an eager float32 fit in float64 on one of `retry_statuses`; else raise or warn."""
    if can_retry_in_float64(result) and int(np.asarray(result.status)) in retry_statuses:
        require_float64(f"{name} did not converge in float32")
    raise_or_warn_on_status(name, result, checks)


class _LabeledAxis(NamedTuple):
    """One labeled axis of a series or data frame."""

    name: str  # of the argument
    position: int
    ndim: int  # of the argument
    labels: Any  # a pandas index or a list

    def list_keys(self) -> list[Any]:
        """List the labels, with the levels of a MultiIndex sorted by name and NaN as None."""
        labels, levels = self.labels, getattr(self.labels, "names", [])
        if len(set(levels) - {None}) == len(levels) > 1:
            labels = labels.reorder_levels(sorted(levels, key=str))
        return [_make_key(label) for label in labels]

    def index_keys(self) -> dict[Any, int]:
        """Map each key to its index. Raise `ValueError` on duplicates."""
        indices = {key: index for index, key in enumerate(self.list_keys())}
        if len(indices) < len(self.labels):
            raise ValueError(f"{self.name} has duplicate labels, so it cannot be aligned")
        return indices


type _Selections = list[tuple[_LabeledAxis, np.ndarray]]  # the indices to take along each axis


def align_labels(
    arguments: dict[str, tuple[ArrayLike, str]], *, support: str = "", log_space: bool = False
) -> list[Any]:
    """Return the values of `arguments`, with the labeled axes that share a letter in one order.

    Each argument is a value and a letter for each of its trailing axes. The axis `support` is
    extended to the union of the labels, with a mass of 0 where one is missing. The row axes, m and
    n, are only checked. Any other axis takes the order of the first argument of the highest rank.
    """
    values = {name: value for name, (value, _) in arguments.items()}
    if not any(hasattr(value, "to_numpy") for value in values.values()):
        return list(values.values())
    axes_by_letter = defaultdict(list)
    for name, (value, letters) in arguments.items():
        labels = _get_axis_labels(value)
        if support and _is_polars_value_counts(value):
            label_column, count_column = labels[1]
            values[name], labels = value[count_column], [list(value[label_column])]
        # A and B are batch axes.
        for position, letter in enumerate(f"AB{letters}"[-len(labels) :] if labels else ""):
            if labels[position] is not None:
                axis = _LabeledAxis(name, position, len(labels), labels[position])
                axes_by_letter[letter].append(axis)

    for letter, axes in axes_by_letter.items():
        if all(_are_equal_labels(axes[0].labels, axis.labels) for axis in axes[1:]):
            continue
        if letter == support:
            selections = _select_union(axes)
        elif letter in "mn" and all(axis.position == 0 for axis in axes):
            check_same_rows(**{axis.name: arguments[axis.name][0] for axis in axes})
            continue
        else:
            names = {
                name
                for name, (value, letters) in arguments.items()
                if letter in letters and value is not None
            }
            selections = _select_permutations(axes, names - {axis.name for axis in axes})
        for (name, position, *_), indices in selections:
            array = np.take(to_real_array(name, values[name]), indices, axis=position)
            if -1 in indices:
                array = array.astype(np.result_type(array, np.float32))
                np.moveaxis(array, position, 0)[indices < 0] = -np.inf if log_space else 0
            values[name] = array
    return list(values.values())


def _get_axis_labels(value: Any) -> list[Any]:
    """Return the labels of each axis of a series or frame, with None for an unlabeled axis."""
    if get_index(value) is not None:
        return value.axes
    columns = get_column_names(value)
    return [None, columns] if columns else []


def _is_polars_value_counts(value: Any) -> bool:
    """Return whether `value` is a frame with one column of labels and one of their counts."""
    return get_index(value) is None and get_column_names(value)[1:] in (["count"], ["proportion"])


def _make_key(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_make_key, label))
    return None if is_missing(label) else label


def _are_equal_labels(first: Any, second: Any) -> bool:
    if isinstance(first, list) or isinstance(second, list):
        return list(first) == list(second)
    return first.equals(second) and (first.nlevels == 1 or first.names == second.names)


def _drop_positional_axes(axes: list[_LabeledAxis]) -> list[_LabeledAxis]:
    key_lists = [axis.list_keys() for axis in axes]
    return [
        axis
        for axis, keys in zip(axes, key_lists, strict=True)
        if not any(is_positional(keys, other_keys) for other_keys in key_lists)
    ]


def _select_union(axes: list[_LabeledAxis]) -> _Selections:
    """Find each axis's index of every label in the union of the labels, or -1 if it is missing."""
    # If any label is not a number, the default labels 0, 1, 2, ... denote positions.
    if not all(isinstance(key, Real | None) for axis in axes for key in axis.list_keys()):
        axes = _drop_positional_axes(axes)
    if len(axes) < 2:
        return []
    lookups = [axis.index_keys() for axis in axes]
    union = dict.fromkeys(key for lookup in lookups for key in lookup)
    return [
        (axis, np.array([lookup.get(key, -1) for key in union], int))
        for axis, lookup in zip(axes, lookups, strict=True)
    ]


def _select_permutations(axes: list[_LabeledAxis], unlabeled_names: set[str]) -> _Selections:
    """Find the indices that put each axis in the order of the argument of the highest rank."""
    # An axis of length 1 broadcasts.
    axes = _drop_positional_axes([axis for axis in axes if len(axis.labels) > 1])
    if not axes:
        return []
    reference = max(axes, key=lambda axis: axis.ndim)
    expected, selections = reference.list_keys(), []
    for axis in axes:
        actual = axis.list_keys()
        if actual == expected:
            continue
        if set(actual) != set(expected):
            difference = describe_difference(actual, expected)
            raise ValueError(
                f"{axis.name} has other labels than {reference.name}: {difference}. "
                f"Rename them, or pass {axis.name}.to_numpy() to pair them by position"
            )
        if unlabeled_names and axis.ndim == reference.ndim:
            raise ValueError(
                f"{reference.name} and {axis.name} have their labels in different orders, so the "
                f"order of {min(unlabeled_names)}, which has no labels, is ambiguous. "
                f"Reindex {axis.name}"
            )
        lookup = axis.index_keys()
        selections.append((axis, np.array([lookup[key] for key in reference.index_keys()])))
    return selections
