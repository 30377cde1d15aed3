"""Cross-fitted log-densities of the domains, and the overlap of source and target that they show.

A classifier of the domains estimates their density ratios; see Bickel, Brueckner and Scheffer,
"Discriminative Learning for Differing Training and Test Distributions" (2007). These classifiers
run in scikit-learn, since `discjax.fit_domain_classifier` would densify sparse text and compile
once for each column count.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy import optimize, sparse, special, stats
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from discjax.estimators import features, fitting, inputs
from discjax.estimators.features import ColumnEncoder, PooledFeatures
from discjax.estimators.fitting import DomainData, Fold
from discjax.estimators.inputs import (
    FloatMatrix,
    FloatVector,
    IndexVector,
    MaskVector,
    NumericTable,
    Table,
)

# Each domain's log-density at each row, up to a constant for the row.
type LogDensities = Float[np.ndarray, "_row _domain"]

# The columns' variances are scaled down to this total, which regularizes a wide table more.
_MAX_TOTAL_VARIANCE = 10.0
_MIN_PROBABILITY = 1e-8
_MIN_LOG_DENSITY = -1e6  # represents a density of 0, and is finite so that it can be scaled by 0
_COMPRESSION_SCALE = 10.0  # in nats
_MAX_CALIBRATION_SCALE = 10.0  # reached when the domains are separable
_SIGNIFICANCE_LEVEL = 0.02  # of each of the two tests for a shift
_DENSITY_NOTE = (
    "The default density uses the transformers of a Pipeline, but not of one in a dict, a search or"
    " a FrozenEstimator. You can pass a density that reads X, such as"
    " make_pipeline(your_encoder, LogisticRegression())."
)


class LogisticDomainClassifier(ClassifierMixin, BaseEstimator):
    """A logistic model of each column's location and dispersion, invariant to the column's units.

    Only the columns that are mostly nonzero are densified, so sparse input stays small.
    """

    def fit(self, X: Table, y: IndexVector, sample_weight: FloatVector | None = None) -> Self:
        """Fit to the domains `y`. Dense and sparse storage give the same model."""
        X = _to_float64_table(X)
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        weights = weights / min(weights.mean(), 1)  # Fractions must not strengthen the penalty.
        nonzero_fractions = weights @ (X != 0) / weights.sum()
        self.dense_mask_ = nonzero_fractions > 0.5
        dense_columns = inputs.to_dense(X[:, self.dense_mask_])
        self.clip_bounds_ = features.compute_clip_bounds(
            dense_columns, margin=1, method="inverted_cdf", weights=sample_weight
        )
        order = np.argsort(self.dense_mask_, kind="stable")  # the column order of `table`

        blocks = self._split_columns(X)
        table = inputs.stack_columns(blocks)
        scaler = StandardScaler(with_mean=False).fit(table, sample_weight=weights)
        self.mean_ = scaler.mean_
        # Standardizing alone would give a rare word the variance of a common one.
        self.inverse_scale_ = np.sqrt(nonzero_fractions[order]) / scaler.scale_
        variance = scaler.var_ @ self.inverse_scale_**2
        self.shrinkage_ = np.sqrt(_MAX_TOTAL_VARIANCE / max(variance, _MAX_TOTAL_VARIANCE))
        self.separation_ = _compute_separation(table, y, weights, scaler)[np.argsort(order)]
        design = self._compute_features(*blocks)
        self.model_ = LogisticRegression(max_iter=1000).fit(design, y, weights)
        self.classes_ = self.model_.classes_
        return self

    def predict_proba(self, X: Table) -> Float[np.ndarray, "row domain"]:
        """Predict the probability of each domain."""
        blocks = self._split_columns(_to_float64_table(X))
        return self.model_.predict_proba(self._compute_features(*blocks))

    def _split_columns(self, X: NumericTable) -> tuple[NumericTable, FloatMatrix]:
        """Return the mostly zero columns unchanged, and the others dense and clipped."""
        dense_columns = inputs.to_dense(X[:, self.dense_mask_])
        return X[:, ~self.dense_mask_], np.clip(dense_columns, *self.clip_bounds_)

    def _compute_features(
        self, sparse_columns: NumericTable, dense_columns: FloatMatrix
    ) -> NumericTable:
        start = sparse_columns.shape[1]
        standardized = (dense_columns - self.mean_[start:]) * self.inverse_scale_[start:]
        # This grows linearly. A square would assign every distant point to the widest domain.
        dispersion = np.hypot(standardized, 1) - np.sqrt(2)
        blocks = [sparse_columns * self.inverse_scale_[:start], standardized, dispersion]
        design = inputs.stack_columns(blocks)
        design *= self.shrinkage_
        return design


class DensityPreprocessor(NamedTuple):
    """Converts X to the learner's features for the default density. A given `density` reads X."""

    is_enabled: bool
    transformer: Any = None
    names: Any = None
    encoder: ColumnEncoder | None = None

    @classmethod
    def from_estimator(cls, estimator: Any, data: DomainData, y: Any) -> "DensityPreprocessor":
        """Fit a Pipeline's transformers to all domains, so that the domains share their columns."""
        (steps, learner), X, transformer = inputs.split_pipeline(estimator), data.X, None
        names = list(X.columns) if inputs.is_frame(X) else None
        if steps:
            transformer, names = make_pipeline(*clone(steps)), None
            weights = fitting.omit_unit_weights(data.weights)
            metadata = {"sample_weight": weights, "groups": data.groups}
            transformer.fit(X, y, **fitting.select_metadata(transformer, "fit", **metadata))
            with suppress(AttributeError):  # Not every transformer names its outputs.
                names = transformer.get_feature_names_out()
        preprocessor = cls(True, transformer, names)
        learners = list(learner.values()) if isinstance(learner, Mapping) else [learner]
        if not all(map(features.accepts_missing_values, learners)):
            return preprocessor
        if not inputs.is_dense_table(X := preprocessor._apply_transformer(X)):
            return preprocessor
        categorical = set().union(*(features.find_categorical_columns(x, X) for x in learners))
        names = inputs.get_feature_names(X) if names is None else list(map(str, names))
        with inputs.add_error_note(_DENSITY_NOTE):
            encoder = ColumnEncoder.from_table(X, names, categorical)
        return cls(True, transformer, encoder.get_output_names(), encoder)

    def transform(self, X: Table, name: str) -> Table:
        """Convert X to the density's input. Error messages call it `name`."""
        if not self.is_enabled:
            return X
        X = self._apply_transformer(X)
        convert = inputs.to_numeric_table if self.encoder is None else self.encoder.transform
        with inputs.add_error_note(_DENSITY_NOTE):
            return convert(X, name)

    def _apply_transformer(self, X: Table) -> Table:
        return X if self.transformer is None else inputs.to_table(self.transformer.transform(X))


class Calibration(NamedTuple):
    """One scale, and an offset for each domain, that calibrate log-densities.

    This is temperature scaling with biases; see Guo, Pleiss, Sun and Weinberger, "On Calibration of
    Modern Neural Networks" (2017).
    """

    scale: float
    offsets: FloatVector

    @classmethod
    def from_held_out(
        cls, log_densities: LogDensities, domains: IndexVector, weights: FloatVector
    ) -> "Calibration":
        """Maximize the likelihood of the held-out rows' domains, with equal weight per domain."""
        logits, domain_count = _compress_log_densities(log_densities), log_densities.shape[1]
        weights = fitting.normalize_by_domain(weights, domains)
        labels = ((np.arange(domain_count)[:, None] == domains) * weights).T
        mass = labels.sum(axis=1, keepdims=True)

        def compute_loss_and_gradient(parameters: FloatVector) -> tuple[float, FloatVector]:
            log_posterior = special.log_softmax(parameters[0] * logits + parameters[1:], axis=1)
            residuals = mass * np.exp(log_posterior) - labels
            gradient = np.r_[np.sum(residuals * logits), residuals.sum(axis=0)]
            return -np.sum(labels * log_posterior), gradient

        bounds = [(0, _MAX_CALIBRATION_SCALE)] + [(None, None)] * domain_count
        initial = np.r_[1.0, np.zeros(domain_count)]
        solution = optimize.minimize(compute_loss_and_gradient, initial, jac=True, bounds=bounds).x
        return cls(float(solution[0]), solution[1:])

    def transform(self, log_densities: LogDensities) -> LogDensities:
        """Apply the calibration."""
        return self.scale * _compress_log_densities(log_densities) + self.offsets


class DomainDensities(NamedTuple):
    """One classifier of the domains, or one density estimator for each domain."""

    estimators: list[Any]
    log_prior: FloatVector | None = None  # None unless the estimator is a classifier
    calibration: Calibration | None = None

    @classmethod
    def from_data(cls, density: Any, data: DomainData) -> "DomainDensities":
        """Fit clones of `density`."""
        if is_classifier(density):
            classifier = data.fit_estimator(density, data.domains)
            return cls([classifier], np.log(np.bincount(data.domains, data.weights)))

        def fit_density(_: int, indices: IndexVector) -> Any:
            return data.take_rows(indices).fit_estimator(density, None)

        return cls(data.fit_by_domain("the density", fit_density))

    def log_sources(self, X: Table) -> LogDensities:
        """Compute finite log-densities, as `discjax.DomainClassifier.log_sources` does."""
        if self.log_prior is None:
            logits = np.column_stack([model.score_samples(X) for model in self.estimators])
        else:
            probabilities = self.estimators[0].predict_proba(X)
            logits = np.log(np.maximum(probabilities, _MIN_PROBABILITY)) - self.log_prior
        if not np.all(logits < np.inf):
            raise ValueError("density returned NaN or an infinite density.")
        # Column-major order, since NumPy is slow to reduce along short rows.
        logits = np.asfortranarray(logits, np.float64)
        logits = np.maximum(logits, -1e300)  # Where every density is 0, all are equal.
        logits = np.maximum(logits - logits.max(axis=1, keepdims=True), _MIN_LOG_DENSITY)
        return logits if self.calibration is None else self.calibration.transform(logits)


class Overlap(NamedTuple):
    """The statistics of a cross-fitted classifier of source against target."""

    coverage: float  # the fraction of target rows whose density ratio the source reaches too
    auc: float
    has_shift: bool
    density_ratios: FloatVector  # target over source, with mean 1, at the source validation rows


def cross_fit_log_densities(
    density: Any, data: DomainData, folds: list[Fold], *, calibrate: bool
) -> tuple[LogDensities, Calibration | None]:
    """Compute out-of-fold log-densities, in the order of the folds' test rows."""

    def predict_fold(fold: Fold) -> LogDensities:
        densities = DomainDensities.from_data(density, data.take_rows(fold.train))
        return densities.log_sources(inputs.take_rows(data.X, fold.test))

    log_densities = np.concatenate([predict_fold(fold) for fold in folds])
    if not calibrate:
        return log_densities, None
    indices = fitting.concatenate_test_indices(folds)
    domains, weights = data.domains[indices], data.weights[indices]
    calibration = Calibration.from_held_out(log_densities, domains, weights)
    return calibration.transform(log_densities), calibration


def compute_log_ratios(log_densities: LogDensities, mixture: FloatVector) -> FloatVector:
    """Compute the log-density of the last domain, the target, over a mixture of the others."""
    return log_densities[:, -1] - special.logsumexp(log_densities[:, :-1], b=mixture, axis=1)


def measure_overlap(pooled: PooledFeatures) -> Overlap:
    """Classify the validation rows by domain, on the columns and their Gaussian features."""
    data, table = pooled.data, pooled.standardized[pooled.validation_indices]
    table = np.hstack([table, 3 * features.compute_gaussian_features(table, 32, data.seed)])
    weights = data.weights[data.source_validation_indices]
    weights = weights / weights.mean()
    source_count, target_count = len(weights), len(data.target_validation_indices)
    is_target = np.arange(len(table)) >= source_count
    balanced_weights = np.r_[weights, np.full(target_count, source_count / target_count)]
    balanced_weights *= min(target_count / source_count, 1)
    log_ratios = _cross_fit_log_ratios(table, is_target, balanced_weights, data.seed)

    # A Mann-Whitney test of the AUC, and a Bonferroni-corrected z-test of each column's mean.
    auc = float(roc_auc_score(is_target, log_ratios, sample_weight=balanced_weights))
    standard_error = np.sqrt(np.sum(weights**2) / source_count**2 + 1 / target_count)
    levels = _SIGNIFICANCE_LEVEL / np.array([1, 2 * len(pooled.names)])
    statistics = np.array([(auc - 0.5) * np.sqrt(12), np.abs(pooled.mean_shifts).max()])
    has_shift = bool(np.any(statistics > standard_error * stats.norm.isf(levels)))

    source_log_ratios = log_ratios[~is_target]
    threshold = np.quantile(source_log_ratios, 1 - _compute_tail_fraction(source_count))
    coverage = float(np.mean(log_ratios[is_target] <= threshold))
    # Truncation follows Ionides, "Truncated Importance Sampling" (2008).
    ratios = np.exp(source_log_ratios - source_log_ratios.max())
    ratios = np.minimum(ratios / ratios.mean(), np.sqrt(source_count))
    return Overlap(coverage, auc, has_shift, ratios / ratios.mean())


def find_separating_columns(pooled: PooledFeatures, min_overlap: float) -> IndexVector:
    """Find the columns, such as a date, in which the target lies outside the source's range."""
    if inputs.is_sparse(pooled.raw):
        return np.arange(0)
    source_count = len(pooled.data.source_validation_indices)
    source, target = np.split(pooled.raw[pooled.validation_indices], [source_count])
    tail_fraction = _compute_tail_fraction(source_count)
    lower, upper = np.quantile(source, [tail_fraction, 1 - tail_fraction], axis=0)
    return np.flatnonzero(np.mean((lower <= target) & (target <= upper), axis=0) < min_overlap)


def _cross_fit_log_ratios(
    table: FloatMatrix, is_target: MaskVector, weights: FloatVector, seed: int
) -> FloatVector:
    """Compute the out-of-fold log-density of the target over the source, at each row."""
    data = DomainData(table, is_target.astype(int), weights, ["source", "target"])
    splitter = StratifiedKFold(3, shuffle=True, random_state=seed)
    folds = [Fold(*split) for split in splitter.split(table, is_target)]
    classifier = LogisticRegression(solver="newton-cholesky", tol=1e-3)
    log_densities, _ = cross_fit_log_densities(classifier, data, folds, calibrate=False)
    row_order = np.argsort(fitting.concatenate_test_indices(folds))
    return compute_log_ratios(log_densities[row_order], np.ones(1))


def _compute_tail_fraction(row_count: int) -> float:
    """Compute the fraction of the source that is too few rows to fit a model to."""
    return 0.5 / np.sqrt(row_count)


def _compress_log_densities(log_densities: LogDensities) -> LogDensities:
    """Shrink large log-ratios, as of long texts, so that one confident error cannot dominate."""
    return _COMPRESSION_SCALE * np.arcsinh(log_densities / _COMPRESSION_SCALE)


def _compute_separation(
    X: NumericTable, domains: IndexVector, weights: FloatVector, scaler: StandardScaler
) -> FloatVector:
    """Compute the fraction of each column's variance that lies between the domains."""
    membership = sparse.csr_array((weights, (domains, np.arange(len(domains)))))
    totals = membership.sum(axis=1)
    offsets = (inputs.to_dense(membership @ X) / totals[:, None] - scaler.mean_) / scaler.scale_
    return totals @ offsets**2 / totals.sum()


def _to_float64_table(X: Table) -> NumericTable:
    return inputs.to_array_semantics(inputs.to_numeric_table(X, "X").astype(np.float64, copy=False))
