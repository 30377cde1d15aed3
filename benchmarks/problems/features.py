"""The public features that `overview` and `growth` time, with their inputs and references.

Nothing was tuned on these inputs. A reference is what a user would write without discjax, or a
lower estimate of the work where no alternative exists. Only workers import this module.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import optax
from numpy.random import Generator
from scipy import optimize, special, stats
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics.pairwise import laplacian_kernel, rbf_kernel

import discjax as dj
from benchmarks.peers.mixture import solve_slsqp
from benchmarks.peers.sdp import solve_cvxopt
from benchmarks.problems import cases
from benchmarks.problems.datasets import Array
from benchmarks.problems.verify import AccuracyTarget, SolutionVerifier
from discjax.estimators import MultiSourceRegressor, ReweightedRegressor

type Calls = list[Callable[[], Any]]


@dataclass(frozen=True)
class FeatureCase:
    """A `function` of the arrays that ``sampler(rng, row_count, column_count)`` returns."""

    name: str
    sampler: Callable[..., Any]
    row_count: int
    column_count: int
    function: Callable[..., Any]

    def generate_arrays(self, row_count: int, dtype: type, seed: int = 2027) -> list[np.ndarray]:
        """Generate the arguments of `function`, with floats in `dtype` and integers in int32."""
        arrays = _sample_cached(self.sampler, row_count, self.column_count, seed)
        return [np.ascontiguousarray(x, dtype if x.dtype.kind == "f" else np.int32) for x in arrays]


@dataclass(frozen=True)
class Feature(FeatureCase):
    """A case with references. `bind_references` maps the same arrays to the calls to time."""

    reference_name: str
    bind_references: Callable[..., Calls]  # The fastest call is reported.
    is_traceable: bool = True
    is_differentiable: bool = True


@cache
def _sample_cached(
    sampler: Callable[..., Any], row_count: int, column_count: int, seed: int
) -> tuple[np.ndarray, ...]:
    return tuple(sampler(np.random.default_rng(seed), row_count, column_count))


def _sample_rows_and_matrix(rng: Generator, row_count: int, column_count: int) -> list[np.ndarray]:
    return [rng.random((size, column_count), np.float32) for size in (row_count, column_count)]


def _sample_labeled_rows(rng: Generator, row_count: int, column_count: int) -> list[np.ndarray]:
    """Sample source rows, their labels, and target rows."""
    source, target = cases.sample_embeddings(rng, row_count, column_count)
    return [source, np.sin(9 * source[:, 0]) + 0.1 * rng.standard_normal(row_count), target]


def _sample_distributions(rng: Generator, row_count: int, column_count: int) -> list[np.ndarray]:
    """Sample two batches of probability distributions, one per row."""
    return [
        x / x.sum(axis=1, keepdims=True)
        for x in rng.gamma(0.5, size=(2, row_count, column_count)) + 1e-9
    ]


def _sample_log_distributions(
    rng: Generator, row_count: int, column_count: int
) -> list[np.ndarray]:
    return [np.log(x) for x in _sample_distributions(rng, row_count, column_count)]


def _sample_domains(rng: Generator, row_count: int, column_count: int) -> list[np.ndarray]:
    """Sample log-densities, predictions, labels and domains of `column_count` sources."""
    domains = rng.choice(
        column_count,
        row_count,
        p=np.arange(1, column_count + 1) / (column_count * (column_count + 1) / 2),
    )
    domains[:column_count] = np.arange(column_count)
    distances = (domains + rng.standard_t(5, row_count))[:, None] - np.arange(column_count)
    labels = rng.standard_normal(row_count)
    predictions = labels[:, None] + 0.3 * distances * rng.standard_normal((row_count, column_count))
    return [-3 * np.log1p(distances**2 / 5), predictions, labels, domains]


def _sample_masses(rng: Generator, row_count: int, column_count: int) -> list[np.ndarray]:
    """Sample the masses of a target and of `column_count` sources on the same points."""
    return [rng.gamma(2, size=row_count), np.exp(_sample_domains(rng, row_count, column_count)[0])]


def _sample_domain_rows(rng: Generator, row_count: int, column_count: int) -> list[np.ndarray]:
    """Sample rows of 8 columns from `column_count` overlapping domains, and their domains.

    The length of the third array passes the domain count to a compiled function.
    """
    domains = np.arange(row_count) % column_count
    x = 0.5 * rng.standard_normal((column_count, 8))[domains] + rng.standard_t(5, (row_count, 8))
    return [x, domains, np.zeros(column_count)]


def _bind_host(function: Callable[..., Any]) -> Callable[..., Calls]:
    """Make a reference that calls `function` on the NumPy arrays."""
    return lambda *arrays: [partial(function, *arrays)]


def _bind_device(function: Callable[..., Any]) -> Callable[..., Calls]:
    """Make a reference that calls the compiled `function` on device arrays."""
    return lambda *arrays: [partial(jax.jit(function), *jax.device_put(arrays))]


def _bind_host_and_device(function: Callable[..., Any]) -> Callable[..., Calls]:
    """Make a reference with both calls of `function`: on NumPy arrays, and compiled."""
    return lambda *arrays: _bind_host(function)(*arrays) + _bind_device(function)(*arrays)


def _bind_discrepancy_solve(**options: Any) -> Callable[..., Any]:
    return lambda *samples: dj.minimize_discrepancy(*samples, **options).value


class _StopSolver(Exception):
    """Raised from a callback to stop a peer."""


class _IterationCounter:
    """A replacement for `Trial` that stops CVXOPT when ``should_stop(count, weights)`` is true."""

    def __init__(self, should_stop: Callable[[int, Array], bool]) -> None:
        self.should_stop, self.count = should_stop, 0

    def submit_solution(self, weights: Array, setting: str) -> None:
        self.count += 1
        if self.should_stop(self.count, weights):
            raise _StopSolver


def _count_cvxopt_iterations(
    source: Array, target: Array, should_stop: Callable[[int, Array], bool]
) -> int:
    counter: Any = _IterationCounter(should_stop)
    with suppress(_StopSolver):
        solve_cvxopt(source, target, counter)
    return counter.count


def _bind_cvxopt(*samples: Array) -> Calls:
    """Bind CVXOPT for as many iterations as it needs to meet discjax's default tolerance."""
    source, target = (x.astype(np.float64) for x in samples)
    verifier, result = SolutionVerifier(source, target), dj.minimize_discrepancy(*samples)
    atol = verifier.compute_default_atol(samples[0].dtype.name)
    accuracy = AccuracyTarget(verifier.compute_lower_bound(*result.witness), 1e-3, atol)
    solve = partial(_count_cvxopt_iterations, source, target)
    iteration_count = solve(lambda _, weights: accuracy.is_met_by(verifier.compute_value(weights)))
    return [partial(solve, lambda count, _: count >= iteration_count)]


def _bind_slsqp(log_sources: Array, *_: Array) -> Calls:
    """Bind float64 SLSQP, to stop within the default tolerance of the certified lower bound."""
    atol = 1e-5 if log_sources.dtype == np.float32 else 1e-8
    max_value = float(dj.fit_mixture_from_samples(log_sources).lower_bound) + atol
    arrays = log_sources.astype(np.float64), np.zeros(len(log_sources))
    return [partial(solve_slsqp, *arrays, 1, max_value, layout) for layout in "FC"]


def _solve_robust_slsqp(
    log_sources: Array, predictions: Array, labels: Array, domains: Array
) -> Array:
    """Minimize the worst-case squared loss by SLSQP, with finite-difference gradients."""
    densities, source_count = np.exp(log_sources.astype(np.float64)), log_sources.shape[1]
    weighted_predictions, domain_sizes = densities * predictions, np.bincount(domains)

    def compute_slack(point: Array) -> Array:
        errors = (weighted_predictions @ point[1:] / (densities @ point[1:]) - labels) ** 2
        return point[0] - np.bincount(domains, errors) / domain_sizes

    constraints = [
        {"type": "ineq", "fun": compute_slack},
        {"type": "eq", "fun": lambda z: z[1:].sum() - 1},
    ]
    initial_point, bounds = np.full(source_count + 1, 1 / source_count), optimize.Bounds(1e-9)
    return optimize.minimize(
        lambda z: z[0], initial_point, bounds=bounds, constraints=constraints
    ).x


def _compute_moment_difference(source: Any, target: Any) -> Any:
    """Compute M(u), without handling offsets, overflow, or NaN and infinite values."""
    return target.T @ target / len(target) - source.T @ source / len(source)


def _compute_discrepancy(source: Any, target: Any) -> Any:
    """Compute the spectral norm of `_compute_moment_difference`."""
    linalg = (jax.numpy if isinstance(source, jax.Array) else np).linalg
    return abs(linalg.eigvalsh(_compute_moment_difference(source, target))).max()


def _compute_renyi(log_p: Array, log_q: Array) -> Array:
    """Compute the divergence of order 3.5 between normalized distributions."""
    return special.logsumexp(3.5 * log_p - 2.5 * log_q, axis=-1) / 2.5


def _repeat_ridge_fit(x: Array, y: Array, *_: Array) -> None:
    """Fit Ridge 100 times: a lower estimate of cross-validating a few dozen candidates."""
    for _ in range(100):
        Ridge().fit(x, y)


def _repeat_gram_product(source: Array, _: Array) -> list[Array]:
    """Compute ``X.T @ X`` 100 times: a lower estimate of the work of 50 solver steps."""
    return [source.T @ source for _ in range(100)]


_GAUSSIAN, _LAPLACIAN = dj.kernels.Gaussian(0.5**0.5), dj.kernels.Laplacian(1.0)
_ARRAY_EXPRESSION = "NumPy or JAX"

# The lines of an entry are its input, the discjax call, and the reference.
# fmt: off
FEATURES = [
    *(
        feature
        for row_count, column_count in [(100_000, 64), (1_000_000, 128)]
        for feature in [
            Feature(
                "second_moment", _sample_rows_and_matrix, row_count, column_count,
                lambda x, _: dj.second_moment(x),
                _ARRAY_EXPRESSION, _bind_host_and_device(lambda x, _: x.T @ x),
            ),
            Feature(
                "quadratic_forms", _sample_rows_and_matrix, row_count, column_count,
                dj.quadratic_forms,
                _ARRAY_EXPRESSION, _bind_host_and_device(lambda x, u: x @ u),
            ),
        ]
    ),
    Feature(
        "moment_difference", cases.sample_categorical, 200_000, 32,
        dj.moment_difference,
        _ARRAY_EXPRESSION, _bind_host_and_device(_compute_moment_difference),
    ),
    Feature(
        "discrepancy", cases.sample_heavy_tails, 200_000, 32,
        dj.discrepancy,
        _ARRAY_EXPRESSION, _bind_host_and_device(_compute_discrepancy),
    ),
    Feature(
        "smooth_discrepancy", cases.sample_embeddings, 20_000, 128,
        partial(dj.smooth_discrepancy, p=4),
        _ARRAY_EXPRESSION, _bind_host_and_device(_compute_discrepancy),
    ),
    Feature(
        "reduce_to_moments", cases.sample_raw_columns, 200_000, 32,
        lambda x, _: dj.reduce_to_moments(np.split(x, 10)).covariance,
        "numpy.cov", _bind_host(lambda x, _: np.cov(x.T, dtype=x.dtype)), is_traceable=False,
    ),
    Feature(
        "project_simplex", cases.sample_heavy_tails, 500_000, 1,
        lambda x, _: dj.project_simplex(x[:, 0]),
        "optax", _bind_device(lambda x, _: optax.projections.projection_simplex(x[:, 0])),
    ),
    Feature(
        "minimize_discrepancy", cases.sample_near_duplicates, 4000, 12,
        _bind_discrepancy_solve(),
        "CVXOPT", _bind_cvxopt,
    ),
    Feature(
        "minimize_discrepancy, floor", cases.sample_categorical, 100_000, 24,
        _bind_discrepancy_solve(min_effective_fraction=0.5),
        "100 products", _bind_host(_repeat_gram_product),
    ),
    Feature(
        "Gaussian.gram", cases.sample_embeddings, 20_000, 48,
        lambda x, y: _GAUSSIAN.gram(x, y[:256]),
        "scikit-learn", _bind_host(lambda x, y: rbf_kernel(x, y[:256], gamma=1)),
    ),
    Feature(
        "Laplacian.gram", cases.sample_embeddings, 20_000, 48,
        lambda x, y: _LAPLACIAN.gram(x, y[:256]),
        "scikit-learn", _bind_host(lambda x, y: laplacian_kernel(x, y[:256], gamma=1)),
    ),
    Feature(
        "kernels.features, rank 128", cases.sample_embeddings, 50_000, 24,
        lambda x, y: dj.kernels.features(_GAUSSIAN, x, y, rank=128)[0],
        "scikit-learn",
        _bind_host(lambda *x: Nystroem(gamma=1, n_components=128).fit_transform(np.vstack(x))),
    ),
    Feature(
        "fit_kernel_ridge, exact", _sample_labeled_rows, 2000, 24,
        lambda x, y, x_new: dj.fit_kernel_ridge(x, y, kernel=_GAUSSIAN).predict(x_new),
        "scikit-learn",
        _bind_host(lambda x, y, x_new: KernelRidge(kernel="rbf", gamma=1).fit(x, y).predict(x_new)),
    ),
    Feature(
        "fit_kernel_ridge, linear", _sample_labeled_rows, 200_000, 24,
        lambda x, y, x_new: dj.fit_kernel_ridge(x, y).predict(x_new),
        "scikit-learn", _bind_host(lambda x, y, x_new: Ridge().fit(x, y).predict(x_new)),
    ),
    Feature(
        "threshold_discrepancy", cases.sample_heavy_tails, 200_000, 1,
        lambda x, y: dj.threshold_discrepancy(x[:, 0], y[:, 0]),
        "SciPy",
        _bind_host(lambda x, y: stats.ks_2samp(x[:, 0], y[:, 0], method="asymp")),
        is_differentiable=False,
    ),
    Feature(
        "renyi_entropy", _sample_distributions, 10_000, 200,
        lambda p, _: dj.renyi_entropy(p, 1),
        "SciPy", _bind_host(lambda p, _: stats.entropy(p.T)),
    ),
    Feature(
        "renyi_divergence", _sample_distributions, 10_000, 200,
        partial(dj.renyi_divergence, alpha=3.5),
        "SciPy", _bind_host(lambda p, q: _compute_renyi(np.log(p), np.log(q))),
    ),
    Feature(
        "renyi_divergence, logs", _sample_log_distributions, 10_000, 200,
        partial(dj.renyi_divergence, alpha=3.5, log_space=True),
        "SciPy", _bind_host(_compute_renyi),
    ),
    Feature(
        "renyi_divergence_from_samples", cases.sample_shifted, 1_000_000, 1,
        lambda p, q: dj.renyi_divergence_from_samples(p[:, 0], q[:, 0], 2).value,
        "SciPy", _bind_host(lambda p, q: special.logsumexp(p - q)),
    ),
    Feature(
        "combine", _sample_domains, 200_000, 8,
        lambda q, h, *_: dj.combine(h, q, np.ones(q.shape[1])),
        "SciPy", _bind_host(lambda q, h, *_: np.sum(special.softmax(q, axis=1) * h, axis=1)),
    ),
    Feature(
        "fit_mixture_from_samples", _sample_domains, 200_000, 8,
        lambda q, *_: dj.fit_mixture_from_samples(q).value,
        "SLSQP", _bind_slsqp,
    ),
    Feature(
        "fit_robust_mixture", _sample_domains, 20_000, 4,
        lambda q, h, y, domains: dj.fit_robust_mixture(h, q, y, domains).value,
        "SLSQP, one start", _bind_host(_solve_robust_slsqp),
    ),
    Feature(
        "fit_domain_classifier", _sample_domains, 50_000, 8,
        lambda _, x, y, d: dj.fit_domain_classifier(x, d, num_domains=8).log_sources(x),
        "scikit-learn",
        _bind_host(lambda _, x, y, d: LogisticRegression().fit(x, d).predict_log_proba(x)),
        is_differentiable=False,
    ),
    Feature(
        "ReweightedRegressor", _sample_labeled_rows, 20_000, 24,
        lambda x, y, x_new: ReweightedRegressor(Ridge()).fit(x, y, X_target=x_new).weights_,
        "100 Ridge fits", _bind_host(_repeat_ridge_fit), is_traceable=False,
    ),
    Feature(
        "MultiSourceRegressor", _sample_domains, 20_000, 4,
        lambda _, x, y, d: MultiSourceRegressor(Ridge()).fit(x, y, domains=d).predict(x),
        "100 Ridge fits",
        _bind_host(lambda _, x, y, d: _repeat_ridge_fit(x, y)),
        is_traceable=False,
    ),
]


def _resize_feature(name: str, row_count: int, column_count: int) -> FeatureCase:
    return replace(
        next(feature for feature in FEATURES if feature.name == name),
        row_count=row_count,
        column_count=column_count,
    )


SOURCE_GROWTH_CASES = [
    _resize_feature("combine", 50_000, 80),
    FeatureCase(
        "combine_r_norm", _sample_domains, 50_000, 80,
        lambda q, h, *_: dj.combine_r_norm(h, q, 2),
    ),
    FeatureCase(
        "bounds.smallest_rho", _sample_masses, 50_000, 80,
        partial(dj.bounds.smallest_rho, r=2),
    ),
    FeatureCase(
        "fit_mixture", _sample_masses, 50_000, 80,
        lambda p, q: dj.fit_mixture(p, q, 2).value,
    ),
    _resize_feature("fit_mixture_from_samples", 50_000, 80),
    _resize_feature("fit_robust_mixture", 2000, 40),
    FeatureCase(
        "fit_domain_classifier", _sample_domain_rows, 20_000, 40,
        lambda x, d, source_zeros: dj.fit_domain_classifier(
            x, d, num_domains=len(source_zeros)
        ).log_sources(x),
    ),
]
BATCH_GROWTH_CASES = [
    *(
        _resize_feature(name, 10_000, 16)
        for name in [
            "second_moment",
            "discrepancy",
            "smooth_discrepancy",
            "combine",
            "fit_kernel_ridge, linear",
            "renyi_entropy",
            "renyi_divergence",
        ]
    ),
    _resize_feature("project_simplex", 50_000, 1),
    _resize_feature("minimize_discrepancy", 500, 12),
    _resize_feature("minimize_discrepancy, floor", 500, 12),
    _resize_feature("fit_mixture_from_samples", 2000, 8),
    _resize_feature("fit_robust_mixture", 1000, 4),
    _resize_feature("fit_domain_classifier", 2000, 8),
]
# fmt: on
