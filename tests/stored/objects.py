"""One object of each kind that users pickle, and the outputs by which it is compared.

A fixture is written once, by the release whose format it holds, and is never regenerated:

    PYTHONPATH=RELEASE_CHECKOUT python tests/stored/objects.py tests/stored/format-N.pickle.gz

A path that ends in ``-options.pickle.gz`` gets the objects with other than the default options.
"""

import gzip
import operator
import pickle
import sys
from pathlib import Path
from types import MethodType

import jax
import numpy as np
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import discjax as dj
from discjax import estimators

METHODS = ("predict", "predict_proba", "predict_shares", "log_sources")


def build_default_cases(source, target, rng):
    """Results and estimators with their default options, each with the rows to predict."""
    y, domains = source[:, 0] ** 2, (source[:, 1] > 0).astype(int)
    log_sources, gaussian = rng.normal(size=(len(source), 2)), dj.kernels.Gaussian()
    objects = {
        "discrepancy": dj.minimize_discrepancy(source, target),
        "kernel_discrepancy": dj.minimize_discrepancy(
            source, target, min_effective_fraction=0.5, kernel=gaussian, rank=16, history=4
        ),
        "moments": dj.reduce_to_moments([target]),
        "threshold": dj.minimize_threshold_discrepancy(source[:, 0], target[:, 0]),
        "linear_ridge": dj.fit_kernel_ridge(source, y),
        "kernel_ridge": dj.fit_kernel_ridge(source, y, kernel=gaussian),
        "low_rank_ridge": dj.fit_kernel_ridge(source, y, kernel=gaussian, rank=16),
        "mixture": dj.fit_mixture_from_samples(log_sources),
        "robust": dj.fit_robust_mixture(source[:, :2], log_sources, y, domains),
        "estimate": dj.renyi_divergence_from_samples(*log_sources.T, 2),
        "order": dj.bounds.tightest_order(lambda alpha: (1 / alpha - 0.3) ** 2),
        "classifier": dj.fit_domain_classifier(source, domains, num_domains=2),
        "reweighted_regressor": estimators.ReweightedRegressor(Ridge()).fit(
            source, y, X_target=target
        ),
        "reweighted_classifier": estimators.ReweightedClassifier(LogisticRegression()).fit(
            source, y > 0.5, X_target=target
        ),
        "multi_regressor": estimators.MultiSourceRegressor(Ridge()).fit(
            source, y, domains=domains, X_target=target
        ),
        "multi_classifier": estimators.MultiSourceClassifier(LogisticRegression()).fit(
            source, y > 0.5, domains=domains
        ),
    }
    cases = {name: (stored, target[:20]) for name, stored in objects.items()}
    counts = sparse.random_array((30, 70_000), density=1e-3, rng=rng).tocsr()
    model = dj.fit_kernel_ridge(counts, source[:30, 0], kernel=dj.kernels.Gaussian())
    return cases | {"sparse_ridge": (model, counts[:5])}


def build_option_cases(source, target):
    """The classes, attributes and references that only other options put in a pickle."""
    y, domains = source[:, 0] ** 2, np.where(source[:, 1] > 0, "upper", "lower")
    pipeline = make_pipeline(StandardScaler(), Ridge())
    y_target = np.where(np.arange(len(target)) < 10, target[:, 0] ** 2, np.nan)

    def fit_reweighted(estimator, kernel, y_target=None):
        options = {"kernel": kernel, "scaling": "standard", "min_effective_fraction": [0.3]}
        model = estimators.ReweightedRegressor(estimator, **options, rank=8, cv=2)
        return model.fit(source, y, X_target=target, y_target=y_target)

    def fit_multi_source(estimator, domains=domains, **options):
        model = estimators.MultiSourceRegressor(estimator, cv=2, **options)
        return model.fit(source, y, domains=domains, X_target=target)

    multi_source = fit_multi_source(pipeline)
    objects = {
        "kernel_function": fit_reweighted(None, operator.matmul),
        "target_labels": fit_reweighted(pipeline, "gaussian", y_target),
        "multi_source_pipeline": multi_source,
        "generative_density": fit_multi_source(Ridge(), density=GaussianMixture(), calibrate=False),
        "estimator_by_domain": fit_multi_source(
            {"lower": Ridge(), "upper": pipeline}, mixture=[1, 3]
        ),
        "one_domain": fit_multi_source(Ridge(), np.zeros(len(y))),
        "several_outputs": estimators.MultiSourceClassifier(
            RidgeClassifier(), mixture="uniform"
        ).fit(source, (source[:, [0, 2]] > 0).astype(int), domains=domains),
        "unfitted_reweighted": estimators.ReweightedClassifier(kernel=dj.kernels.Laplacian(2.0)),
        "unfitted_multi_source": estimators.MultiSourceRegressor(Ridge(), temperature=2.0),
        "bound_method": multi_source.predict,
        "summary_text": multi_source.summary_,
        "references": [
            estimators.ReweightedRegressor.predict,
            estimators.MultiSourceRegressor.predict_shares,
            estimators.OverlapWarning("message"),
            dj.ConvergenceWarning("message"),
            dj.Status.CONVERGED,
        ],
        "linear_kernel": dj.kernels.Linear(),
        "polynomial_kernel": dj.kernels.Polynomial(degree=2),
        "accelerated_gradient": dj.solvers.AcceleratedGradient(),
        "dual_gradient": dj.solvers.DualGradient(),
        "frobenius": dj.solvers.Frobenius(),
        "interior_point": dj.solvers.InteriorPoint(),
        "nesterov": dj.solvers.Nesterov(epsilon=0.1),
    }
    return {name: (stored, target[:20]) for name, stored in objects.items()}


def compute_outputs(stored, rows):
    """The object's predictions for `rows`, and its public numeric fields."""
    if isinstance(stored, MethodType):
        return {"call": stored(rows)}
    if isinstance(stored, str | list):
        return {"length": len(stored)}
    is_fitted = not hasattr(stored, "fit") or hasattr(stored, "n_features_in_")
    methods = [name for name in METHODS if is_fitted and hasattr(stored, name)]
    outputs = {name: getattr(stored, name)(rows) for name in methods}
    fields = stored._asdict() if isinstance(stored, tuple) else vars(stored)
    for name, field in fields.items():
        for index, leaf in enumerate(jax.tree.leaves(field)):
            is_array = isinstance(leaf, np.ndarray | jax.Array | float | int)
            if is_array and not name.startswith("_") and np.asarray(leaf).dtype.kind in "biuf":
                outputs[f"{name}[{index}]"] = leaf
    if hasattr(stored, "summary_"):
        outputs["summary_is_printable"] = bool(str(stored.summary_))
    return {name: np.asarray(output) for name, output in outputs.items()}


def write_fixture(path):
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(200, 3)), rng.normal([1, 0, 0], 0.6, size=(200, 3))
    if path.name.endswith("-options.pickle.gz"):
        cases, protocols = build_option_cases(source, target), {"multi_source_pipeline": 0}
    else:
        cases, protocols = build_default_cases(source, target, rng), {}
    entries = {
        name: (pickle.dumps(stored, protocols.get(name)), rows, compute_outputs(stored, rows))
        for name, (stored, rows) in cases.items()
    }
    path.write_bytes(gzip.compress(pickle.dumps(entries)))


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
