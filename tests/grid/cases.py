"""A call of a public function, and the small points that the cases share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import jax
import numpy as np

import discjax as dj

HOST_FUNCTIONS = {"accelerator_path", "solve_many"}
SOLVERS_WITHOUT_TOLERANCE = {"fit_domain_classifier", "cross_fit_log_sources"}

ROW_COUNT, COLUMN_COUNT = 6, 3
DOMAINS = np.arange(ROW_COUNT) % 2


def call_directly(function, **arguments):
    return function(**arguments)


@dataclass(frozen=True)
class Case:
    name: str  # as reached from `discjax`
    points: list[dict]  # float arguments, of one shape from point to point
    call: Callable = call_directly  # returns the differentiable outputs
    variant: str = ""
    tolerance: str | None = None  # the argument that sets a solver's accuracy
    zero_gradient: tuple[str, ...] = ()  # arguments in which the derivative is 0 at all the points
    nonnegative: tuple[str, ...] = ()  # arguments whose zeros are differentiated from above
    solver_step: float = 1e-4  # of the differences, which divide a solver's error by it

    def __call__(self, point, tolerance):
        options = {self.tolerance: tolerance} if self.tolerance else {}
        return jax.tree.leaves(self.call(attrgetter(self.name)(dj), **point, **options))

    @property
    def is_solver(self):
        return self.tolerance is not None or self.name in SOLVERS_WITHOUT_TOLERANCE

    def __str__(self):
        return f"{self.name} {self.variant}".strip()


def make_axis_rows(*lengths):
    return np.concatenate([np.diag(lengths), -np.diag(lengths)])


def make_generic_pool(seed):
    """Make random arrays without ties, keyed by their role."""
    rng = np.random.default_rng(seed)
    square = rng.normal(size=(2, COLUMN_COUNT, COLUMN_COUNT))
    return {
        "source": rng.normal(size=(ROW_COUNT, COLUMN_COUNT)),
        "target": rng.normal(0.3, 1.6, size=(ROW_COUNT, COLUMN_COUNT)),
        "u": rng.uniform(0.5, 1.5, ROW_COUNT),
        "v": rng.uniform(0.5, 1.5, ROW_COUNT),
        "y": rng.normal(size=ROW_COUNT),
        "z": rng.normal(size=ROW_COUNT),
        "mean": rng.normal(size=COLUMN_COUNT),
        "narrow": np.eye(COLUMN_COUNT) + square[0] @ square[0].T / 10,
        "broad": 2 * np.eye(COLUMN_COUNT) + square[1] @ square[1].T / 10,
        "predictions": rng.normal(size=(ROW_COUNT, 2)),
        "logs": np.eye(2)[DOMAINS] + 0.5 * rng.normal(size=(ROW_COUNT, 2)),
        "counts": 2 * np.eye(2)[DOMAINS] + rng.uniform(0.5, 1.5, (ROW_COUNT, 2)),
        "mixture": rng.uniform(0.5, 1.5, 2),
    }


GENERIC = [make_generic_pool(0), make_generic_pool(1)]
# Swapping two axes changes nothing, so moments and Gram matrices have a repeated eigenvalue.
# It is not the largest, where the spectral norm has a kink.
REPEATED = make_generic_pool(2) | {
    "source": make_axis_rows(1.0, 1.0, 0.5),
    "target": make_axis_rows(0.75, 0.75, 2.0),
    "u": np.ones(ROW_COUNT),
    "v": np.ones(ROW_COUNT),
    "narrow": np.eye(COLUMN_COUNT),
    "broad": np.diag([2.0, 2.0, 3.0]),
}


def make_points(pools, **arguments):
    """Make a point from each pool. A string names one of its arrays; other values are literal."""
    return [
        {
            name: np.asarray(pool[value] if isinstance(value, str) else value, float)
            for name, value in arguments.items()
        }
        for pool in pools
    ]


make_all_points, make_generic_points = (
    partial(make_points, [*GENERIC, REPEATED]),
    partial(make_points, GENERIC),
)
SAMPLE_ARGUMENTS = {"source": "source", "target": "target", "target_weights": "v"}
DISCREPANCY_ARGUMENTS, SOLVER_ARGUMENTS = (
    SAMPLE_ARGUMENTS | {"weights": "u"},
    SAMPLE_ARGUMENTS | {"source_weights": "u"},
)
ENSEMBLE_ARGUMENTS = {"predictions": "predictions", "log_sources": "logs"}
CLASSIFIER_ARGUMENTS = {"x": "source", "sample_weights": "u", "regularization": 0.7}


def select_fields(*names, **static):
    return lambda function, **arguments: attrgetter(*names)(function(**arguments, **static))


def add_gaussian_kernel(call):
    def call_with_kernel(function, bandwidth, **arguments):
        return call(function, kernel=dj.kernels.Gaussian(bandwidth), **arguments)

    return call_with_kernel
