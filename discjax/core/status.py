"""The status of a solve, and the errors and warnings that report it."""

import enum
import os
import warnings
from dataclasses import dataclass, field
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from discjax.core.linalg import (
    BoolScalar,
    IntScalar,
    mask_with_nan,
)

# The input of `Checks`: whether each check passes, keyed by the error message of a failure.
type Conditions = dict[str, BoolScalar]


class Status(enum.IntEnum):
    """The meaning of a result's int32 `status`: ``Status(int(result.status))``."""

    CONVERGED = 0
    """The gap is within the tolerance."""
    MAX_STEPS = 1
    """`max_steps` was reached. The weights are the best found and the bounds are valid."""
    STALLED = 2
    """The gap stopped decreasing. The weights are the best found and the bounds are valid."""
    INVALID_INPUT = 3
    """An input is NaN, infinite or out of range. Every float in the result is NaN."""
    INFINITE = 4
    """No mixture of the sources covers the target."""


class ConvergenceWarning(UserWarning):
    """A solver returned without certifying its tolerance."""


_PACKAGE_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ADVICE = {
    Status.MAX_STEPS: "raise max_steps, or loosen the tolerance",
    Status.STALLED: "loosen the tolerance, use float64, or put the columns on one scale",
    Status.INFINITE: "the target has mass where no source has any",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checks:
    """Checks on values that run inside the compiled program, each with its error message."""

    passed: Array
    causes: tuple[str, ...] = field(metadata={"static": True})

    @classmethod
    def from_conditions(cls, conditions: Conditions) -> "Checks":
        """Collect the checks in order of precedence: only the first failure is reported."""
        return cls(jnp.stack(list(conditions.values())), tuple(conditions))

    @property
    def is_valid(self) -> BoolScalar:
        """Whether every check passed."""
        return jnp.all(self.passed)


class SolverResult(Protocol):
    """The fields that every result of a solver has."""

    @property
    def status(self) -> Array: ...
    @property
    def gap(self) -> Array: ...
    @property
    def num_steps(self) -> Array: ...


def compute_final_status(
    is_valid: BoolScalar, converged: BoolScalar, out_of_steps: BoolScalar
) -> IntScalar:
    """Compute the `Status` code of a finished solve."""
    unconverged = jnp.where(out_of_steps, Status.MAX_STEPS.value, Status.STALLED.value)
    status = jnp.where(converged, Status.CONVERGED.value, unconverged)
    return jnp.where(is_valid, status, Status.INVALID_INPUT.value).astype(jnp.int32)


def fill_nan_if_invalid[Tree](is_valid: BoolScalar, result: Tree) -> Tree:
    """Replace every float of `result` with NaN unless `is_valid`."""
    return jax.tree.map(lambda x: mask_with_nan(is_valid, x) if x.dtype.kind == "f" else x, result)


def raise_on_failure(checks: Checks) -> None:
    """Raise `ValueError` for the first failed check, unless the checks are being traced."""
    try:
        passed = np.asarray(checks.passed)
    except jax.errors.TracerArrayConversionError:
        return
    if not passed.all():
        raise ValueError(checks.causes[int(np.argmin(passed))])


def raise_or_warn_on_status(
    name: str, result: SolverResult, checks: Checks, *, on_stall: str | None = None
) -> None:
    """Raise on invalid input and warn on non-convergence, unless the status is being traced."""
    try:
        status = Status(int(np.asarray(result.status)))
    except jax.errors.TracerArrayConversionError:
        return
    if status == Status.INVALID_INPUT:
        raise_on_failure(checks)
    if status != Status.CONVERGED:
        advice = on_stall if on_stall and status == Status.STALLED else _ADVICE[status]
        gap = jax.lax.stop_gradient(result.gap)
        warnings.warn(
            f"{name} did not converge: {status.name} after {result.num_steps} steps, "
            f"with a gap of {gap:.3g}; {advice}",
            ConvergenceWarning,
            skip_file_prefixes=(_PACKAGE_PREFIX,),
        )
