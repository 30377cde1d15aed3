"""The cases of the multi-source functions and the bounds."""

import inspect
from functools import partial

import jax
import numpy as np

import discjax as dj
from tests.bounds.test_edges import ARGUMENT_VALUES, VECTORIZED_NAMES
from tests.grid.cases import (
    CLASSIFIER_ARGUMENTS,
    DISCREPANCY_ARGUMENTS,
    DOMAINS,
    ENSEMBLE_ARGUMENTS,
    GENERIC,
    Case,
    call_directly,
    make_all_points,
    make_generic_points,
    make_points,
    select_fields,
)


# Its argument is a function, which is new at each call: only an enclosing jit can keep the program.
@partial(jax.jit, static_argnums=0)
def find_best_order(function, loss, rate):
    return function(lambda a: dj.bounds.target_loss(loss, rate * a, a, max_loss=1))


class SearchCase(Case):
    """The order that a search finds is only as smooth as a solver's result."""

    is_solver = True


def make_degenerate(pool, *, zero):
    """The last row duplicates the second, and the first has the weight `zero`."""
    names = ("source", "u", "v", "y", "z", "predictions", "logs", "counts")
    pool = pool | {name: pool[name][[0, 1, 2, 3, 4, 1]] for name in names}
    return pool | {"u": np.r_[zero, pool["u"][1:]]}


make_points_with_zero_weight = partial(make_points, [*GENERIC, make_degenerate(GENERIC[0], zero=0)])
make_points_with_duplicates = partial(make_points, [*GENERIC, make_degenerate(GENERIC[0], zero=1)])
MIXTURE_FIELDS = select_fields("weights", "value", "lower_bound", "effective_size")


def predict_and_describe(fit, new, **data):
    model = fit(**data, domains=DOMAINS, num_domains=2)
    return model.log_sources(new), model[:4]


# At order 3.5 a mass of 0 has enough derivatives for one-sided differences.
MULTI_SOURCE = [
    Case("renyi_entropy", make_points_with_zero_weight(p="u", alpha=3.5), nonnegative=("p",)),
    Case(
        "renyi_divergence",
        make_points_with_zero_weight(p="u", q="v", alpha=3.5),
        nonnegative=("p",),
    ),
    Case(
        "renyi_divergence_from_samples",
        make_points_with_zero_weight(log_p="y", log_q="z", alpha=2.5, sample_weights="u"),
        nonnegative=("sample_weights",),
    ),
    Case(
        "gaussian_renyi_divergence",
        make_all_points(
            mean_p="mean", covariance_p="narrow", mean_q=[0, 0, 1], covariance_q="broad", alpha=2.5
        ),
    ),
    Case(
        "combine",
        make_generic_points(**ENSEMBLE_ARGUMENTS, weights="mixture", eta=0.1, log_base_density="y")
        + make_points_with_duplicates(
            **ENSEMBLE_ARGUMENTS, weights=[0, 1], eta=0.1, log_base_density="y"
        )[-1:],
        nonnegative=("weights",),
    ),
    Case("combine_r_norm", make_points_with_duplicates(**ENSEMBLE_ARGUMENTS, r=2.5)),
    Case(
        "fit_mixture",
        make_points_with_zero_weight(target="u", sources="counts", alpha=3.5),
        MIXTURE_FIELDS,
        tolerance="atol",
        nonnegative=("target",),
    ),
    Case(
        "fit_mixture_from_samples",
        make_points_with_zero_weight(
            log_sources="logs", alpha=1.5, log_target="v", sample_weights="u"
        ),
        MIXTURE_FIELDS,
        tolerance="atol",
        nonnegative=("sample_weights",),
    ),
    Case(
        "fit_robust_mixture",
        make_points_with_zero_weight(**ENSEMBLE_ARGUMENTS, labels="y", sample_weights="u", eta=0.1),
        select_fields("weights", "value", "losses", "gap", domains=DOMAINS),
        tolerance="rtol",
        nonnegative=("sample_weights",),
    ),
    # A classifier jumps at a weight of 0.
    Case(
        "fit_domain_classifier",
        make_all_points(**CLASSIFIER_ARGUMENTS, new="target")
        + make_points_with_duplicates(**CLASSIFIER_ARGUMENTS, new="target")[-1:],
        predict_and_describe,
    ),
    Case(
        "cross_fit_log_sources",
        make_points_with_duplicates(**CLASSIFIER_ARGUMENTS),
        partial(call_directly, domains=DOMAINS, num_domains=2, folds=3),
    ),
]


def make_bound_case(name):
    """Make the case of a bound, at ordinary values of all its arguments."""
    static = {
        "uniform_mixture_divergence": {"num_sources": 2},
        "discrepancy_deviation": {"power": 2},  # a radius requires this power
        "worst_case_distribution": {"errors": np.array([True, False])},
    }.get(name, {})
    parameters = inspect.signature(getattr(dj.bounds, name)).parameters
    arguments = {
        key: ARGUMENT_VALUES[key][0]
        for key in parameters
        if key in ARGUMENT_VALUES and key not in static
    }
    if name in ("any_hypothesis_loss", "uniform_mixture_divergence"):
        arguments["r"] = 0.7  # from 1 on it changes nothing
    points = [{key: scale * np.array(x) for key, x in arguments.items()} for scale in (1.0, 0.9)]
    # Where a bound is only clipped at the largest loss, it is below that here.
    zero_gradient = ("max_loss", "r") if name == "r_norm_loss" else ("max_loss",)
    return Case(
        f"bounds.{name}", points, partial(call_directly, **static), zero_gradient=zero_gradient
    )


ORDER_POINTS = [{"loss": np.array(0.01), "rate": np.array(x)} for x in (0.5, 0.1)]
BOUNDS = [
    *map(make_bound_case, VECTORIZED_NAMES),
    Case(
        "bounds.label_discrepancy",
        make_all_points(**DISCREPANCY_ARGUMENTS, source_labels="y", target_labels="z", radius=0.1)
        + make_points_with_zero_weight(
            **DISCREPANCY_ARGUMENTS, source_labels="y", target_labels="z", radius=0.1
        )[-1:],
        nonnegative=("weights",),
    ),
    Case("bounds.tightest_order", ORDER_POINTS, lambda *a, **b: find_best_order(*a, **b).value),
    SearchCase("bounds.tightest_order", ORDER_POINTS, find_best_order, variant="alpha"),
]
