"""The papers' guarantees, as functions of losses, divergences and discrepancies.

Divergences are in nats. Sources lie along the last axis of an argument, and all other axes
broadcast. Unless a function says otherwise, it returns an array of that broadcast shape, written
(...). An argument that is NaN or outside its range gives NaN in its own batch element. A wrong
shape raises `ValueError`.
"""

from discjax.bounds.approximate import (
    approximate_known_target_loss,
    approximate_mixture_divergence,
    approximate_mixture_loss,
    approximate_unknown_target_loss,
    chained_divergence,
    chained_orders,
    mixture_divergence,
)
from discjax.bounds.discrepancy import (
    adapted_loss,
    adapted_squared_loss,
    discrepancy_deviation,
    kernel_rademacher,
    label_discrepancy,
    loss_difference,
    pointwise_lipschitz_difference,
    pointwise_squared_difference,
    population_discrepancy,
    ridge_distance,
)
from discjax.bounds.norm_bounded import (
    any_hypothesis_loss,
    r_norm_loss,
    smallest_rho,
    smallest_rho_from_samples,
    uniform_mixture_divergence,
)
from discjax.bounds.transfer import (
    TightestOrder,
    differing_labels_loss,
    differing_labels_power_loss,
    known_target_loss,
    mixture_target_loss,
    target_loss,
    target_loss_from_pointwise,
    tightest_order,
    unknown_target_loss,
)
from discjax.bounds.worst_case import attainable_loss, worst_case_distribution, worst_case_loss

__all__ = [
    "TightestOrder",
    "adapted_loss",
    "adapted_squared_loss",
    "any_hypothesis_loss",
    "approximate_known_target_loss",
    "approximate_mixture_divergence",
    "approximate_mixture_loss",
    "approximate_unknown_target_loss",
    "attainable_loss",
    "chained_divergence",
    "chained_orders",
    "differing_labels_loss",
    "differing_labels_power_loss",
    "discrepancy_deviation",
    "kernel_rademacher",
    "known_target_loss",
    "label_discrepancy",
    "loss_difference",
    "mixture_divergence",
    "mixture_target_loss",
    "pointwise_lipschitz_difference",
    "pointwise_squared_difference",
    "population_discrepancy",
    "r_norm_loss",
    "ridge_distance",
    "smallest_rho",
    "smallest_rho_from_samples",
    "target_loss",
    "target_loss_from_pointwise",
    "tightest_order",
    "uniform_mixture_divergence",
    "unknown_target_loss",
    "worst_case_distribution",
    "worst_case_loss",
]
