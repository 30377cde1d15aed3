"""The cases of the kernels, and of the single-source functions except the solver."""

from functools import partial

import numpy as np

import discjax as dj
from tests.grid.cases import (
    DISCREPANCY_ARGUMENTS,
    GENERIC,
    REPEATED,
    Case,
    add_gaussian_kernel,
    call_directly,
    make_all_points,
    make_generic_points,
    make_generic_pool,
    make_points,
)

# Duplicate rows within a sample and between the two, and weights of 0 on those and on others.
DEGENERATE = make_generic_pool(3)
DEGENERATE["source"][[1, 2]] = DEGENERATE["source"][0]
DEGENERATE["target"][0] = DEGENERATE["source"][3]
DEGENERATE["u"][[2, 5]] = DEGENERATE["v"][[1, 4]] = 0
DEGENERATE["y"][2] = DEGENERATE["y"][0]
WEIGHTS = ("weights", "target_weights")

make_points_with_duplicates = partial(make_points, [*GENERIC, REPEATED, DEGENERATE])


def evaluate_kernel(kernel, x, y, **parameters):
    return kernel(**parameters).gram(x, y), kernel(**parameters).diagonal(x)


def resolve_bandwidth(kernel, x):
    return kernel().resolve(x).bandwidth


def call_on_gram(function, x, lengths):
    """Call `function` on a Gram matrix whose diagonal also depends on the arguments."""
    return function(lengths[:, None] * dj.kernels.Gaussian(1.5).gram(x, x) * lengths[None, :], 2)


def call_on_moments(function, source, mean, covariance):
    return function(source, dj.Moments(mean, covariance))


def fit_and_predict(function, new, **arguments):
    model = function(**arguments)
    return model.predict(new), model.coefficients, model.centre, model.offset, model.basis


def list_threshold_fields(function, **arguments):
    result = function(**arguments)
    return result[:5], result.gap


RIDGE = {"x": "source", "y": "y", "weights": "u", "regularization": 0.1, "new": "target"}
# The value jumps where tied points separate.
UNTIED = [*GENERIC, DEGENERATE | {"y": GENERIC[0]["y"]}]

SINGLE_SOURCE = [
    Case(
        "second_moment",
        make_points_with_duplicates(x="source", weights="u"),
        nonnegative=("weights",),
    ),
    Case("quadratic_forms", make_points_with_duplicates(x="source", matrix="broad")),
    Case(
        "moment_difference",
        make_points_with_duplicates(**DISCREPANCY_ARGUMENTS),
        nonnegative=WEIGHTS,
    ),
    Case("trace_power", make_all_points(matrix="broad", p=2.5)),
    Case("project_simplex", make_generic_points(v="u")),
    Case("discrepancy", make_points_with_duplicates(**DISCREPANCY_ARGUMENTS), nonnegative=WEIGHTS),
    Case(
        "discrepancy",
        make_points_with_duplicates(source="source", mean="mean", covariance="broad"),
        call_on_moments,
        "of moments",
    ),
    Case(
        "smooth_discrepancy",
        make_points_with_duplicates(**DISCREPANCY_ARGUMENTS, p=2.5),
        nonnegative=WEIGHTS,
    ),
    Case(
        "smooth_discrepancy",
        make_points_with_duplicates(**DISCREPANCY_ARGUMENTS, p=2, bandwidth=1.5),
        add_gaussian_kernel(call_directly),
        "kernel",
        nonnegative=WEIGHTS,
    ),
    Case(
        "reduce_to_moments",
        make_points(
            [*GENERIC, DEGENERATE, DEGENERATE | {"u": np.zeros(6), "v": np.eye(6)[2]}],
            x="source",
            u="u",
            y="target",
            v="v",
        ),
        lambda function, x, u, y, v: function([(x, u), (y, v)]),
        nonnegative=("u", "v"),
    ),
    Case(
        "threshold_discrepancy",
        make_points(UNTIED, source="y", target="z", weights="u", target_weights="v"),
        zero_gradient=("source", "target"),
        nonnegative=WEIGHTS,
    ),
    Case(
        "minimize_threshold_discrepancy",
        make_points(UNTIED, source="y", target="z", target_weights="v"),
        list_threshold_fields,
        zero_gradient=("source", "target"),
        nonnegative=("target_weights",),
    ),
    Case(
        "fit_kernel_ridge",
        make_points_with_duplicates(**RIDGE, bandwidth=1.5),
        add_gaussian_kernel(fit_and_predict),
        nonnegative=("weights",),
    ),
]

KERNELS = [
    Case("kernels.Linear", make_points_with_duplicates(x="source", y="target"), evaluate_kernel),
    Case(
        "kernels.Polynomial",
        make_points_with_duplicates(x="source", y="target", scale=0.5, offset=1.5),
        evaluate_kernel,
    ),
    Case(
        "kernels.Gaussian",
        make_points_with_duplicates(x="source", y="target", bandwidth=1.5),
        evaluate_kernel,
    ),
    Case("kernels.Gaussian", make_generic_points(x="source"), resolve_bandwidth, "median"),
    Case(
        "kernels.Laplacian",
        make_generic_points(x="source", y="target", bandwidth=1.5),
        evaluate_kernel,
    ),
    Case(
        "kernels.features",
        make_points_with_duplicates(source="source", target="target", bandwidth=1.5),
        add_gaussian_kernel(lambda function, **arguments: function(**arguments, rank=4)),
    ),
    Case("kernels.features_from_gram", make_generic_points(x="source", lengths="u"), call_on_gram),
]
