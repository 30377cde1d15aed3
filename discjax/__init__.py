"""Domain adaptation in JAX, with a certificate for every answer."""

from discjax import bounds, kernels, solvers
from discjax.batches import solve_many
from discjax.core.devices import accelerator_path
from discjax.core.feasible_set import project_simplex
from discjax.core.solver_loop import History
from discjax.core.status import ConvergenceWarning, Status
from discjax.multi_source.classifier import (
    DomainClassifier,
    cross_fit_log_sources,
    fit_domain_classifier,
)
from discjax.multi_source.combining import combine, combine_r_norm
from discjax.multi_source.mixture import MixtureResult, fit_mixture, fit_mixture_from_samples
from discjax.multi_source.renyi import (
    DivergenceEstimate,
    gaussian_renyi_divergence,
    renyi_divergence,
    renyi_divergence_from_samples,
    renyi_entropy,
)
from discjax.multi_source.robust import RobustMixtureResult, fit_robust_mixture
from discjax.pickle_compat import register_migrations
from discjax.single_source.data import Moments
from discjax.single_source.minimize import minimize_discrepancy
from discjax.single_source.moments import (
    discrepancy,
    moment_difference,
    quadratic_forms,
    reduce_to_moments,
    second_moment,
    smooth_discrepancy,
)
from discjax.single_source.problem import DiscrepancyResult, Witness
from discjax.single_source.ridge import KernelRidge, fit_kernel_ridge
from discjax.single_source.smoothing import trace_power
from discjax.single_source.thresholds import (
    ThresholdResult,
    minimize_threshold_discrepancy,
    threshold_discrepancy,
)

__version__ = "0.1.0"

register_migrations()

__all__ = [
    "ConvergenceWarning",
    "DiscrepancyResult",
    "DivergenceEstimate",
    "DomainClassifier",
    "History",
    "KernelRidge",
    "MixtureResult",
    "Moments",
    "RobustMixtureResult",
    "Status",
    "ThresholdResult",
    "Witness",
    "accelerator_path",
    "bounds",
    "combine",
    "combine_r_norm",
    "cross_fit_log_sources",
    "discrepancy",
    "fit_domain_classifier",
    "fit_kernel_ridge",
    "fit_mixture",
    "fit_mixture_from_samples",
    "fit_robust_mixture",
    "gaussian_renyi_divergence",
    "kernels",
    "minimize_discrepancy",
    "minimize_threshold_discrepancy",
    "moment_difference",
    "project_simplex",
    "quadratic_forms",
    "reduce_to_moments",
    "renyi_divergence",
    "renyi_divergence_from_samples",
    "renyi_entropy",
    "second_moment",
    "smooth_discrepancy",
    "solve_many",
    "solvers",
    "threshold_discrepancy",
    "trace_power",
]
