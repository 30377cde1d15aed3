"""The search for a combining rule: mixture weights and a temperature, ranked on held-out rows.

The distribution-weighted combining rule is that of Mansour, Mohri and Rostamizadeh, "Multiple
Source Adaptation and the Renyi Divergence" (2009).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from scipy import special
from sklearn.metrics import roc_auc_score

from discjax.core.size_buckets import choose_padded_size, pad_to_shape, unpad_weights
from discjax.estimators import fitting, scoring
from discjax.estimators.domain_classifier import (
    DomainDensities,
    LogDensities,
    LogisticDomainClassifier,
    compute_log_ratios,
    cross_fit_log_densities,
)
from discjax.estimators.fitting import DomainData, Fold
from discjax.estimators.inputs import FloatMatrix, FloatVector, IndexVector, Table, stack_rows
from discjax.multi_source.combining import DEFAULT_ETA
from discjax.multi_source.mixture import fit_mixture_from_samples
from discjax.multi_source.robust import fit_robust_mixture

# The prediction of each domain's model, minus the label.
type ModelResiduals = Float[np.ndarray, "_row _domain _output"]

_MIN_DENSITY_ROW_COUNT = 30  # to estimate the density of the target, or of a domain
_MIN_PADDED_COLUMN_COUNT = 4
_MAX_ROBUST_ROW_COUNT = 4096  # sufficient for one parameter per domain
_MIN_ROBUST_ROWS_PER_DOMAIN = 64
# In order of preference. At infinity the densities have no effect.
_TEMPERATURES = (1.0, 2.0, 0.5, 4.0, 0.25, 8.0, 16.0, np.inf)
_TIE_RTOL = 1e-3


class MixtureOptions(NamedTuple):
    """The validated parameters of a multi-source estimator that define its combining rule."""

    density: Any
    mixture: str | FloatVector
    alpha: float
    temperature: float | None  # None to search
    calibrate: bool


class Criterion(NamedTuple):
    """The learners' loss on the labels, and the caller's scorer if there is one."""

    loss: scoring.Loss
    loss_name: str
    row_weights: FloatVector  # from the class weights
    labels: FloatMatrix  # one column per output or class
    scorer: scoring.Scorer | None

    def take_rows(self, indices: IndexVector) -> "Criterion":
        """Select rows by position."""
        return self._replace(row_weights=self.row_weights[indices], labels=self.labels[indices])

    def compute_losses(self, residuals: FloatMatrix) -> FloatMatrix:
        """Compute the loss of each entry of the predictions ``labels + residuals``."""
        predictions, labels = map(self.loss.transform, (self.labels + residuals, self.labels))
        return self.row_weights[:, None] * self.loss(predictions, labels)


class HeldOutRows(NamedTuple):
    """The out-of-fold residuals and log-densities of the source rows."""

    residuals: ModelResiduals
    log_densities: LogDensities
    domains: IndexVector
    weights: FloatVector  # They sum to 1 in each domain.
    criterion: Criterion

    @property
    def uniform_mixture(self) -> FloatVector:
        """Equal weights for the domains."""
        domain_count = self.log_densities.shape[1]
        return np.full(domain_count, 1 / domain_count)

    def combine_residuals(self, mixture: FloatVector, temperature: float) -> FloatMatrix:
        """Compute the combined prediction minus the label."""
        shares = compute_shares(self.log_densities, mixture, temperature)
        return np.einsum("nk,nkc->nc", shares, self.residuals)

    def compute_errors(self, mixture: FloatVector, temperature: float) -> FloatVector:
        """Compute the loss of the combined prediction on each row."""
        return self.criterion.compute_losses(self.combine_residuals(mixture, temperature)).sum(1)

    def average_by_domain(self, values: Shaped[np.ndarray, " row"]) -> FloatVector:
        """Compute the weighted mean of `values` over each domain's rows."""
        return np.bincount(self.domains, self.weights * values)

    def compute_row_weights(self, mixture: FloatVector) -> FloatVector:
        """Compute the weights under which the rows are a sample of `mixture`."""
        return mixture[self.domains] * self.weights


class MixtureCandidate(NamedTuple):
    """Mixture weights at their best temperature."""

    name: str
    mixture: FloatVector
    temperature: float
    error: float
    gain: float  # the fraction of the unweighted average's error that it removes
    standard_error: float  # of the gain


class TargetFit(NamedTuple):
    """The Renyi mixture, and how well it describes the target."""

    mixture: FloatVector
    gain: float  # in log-likelihood per target row, over the uniform mixture
    auc: float  # of classifying the target against the mixture; NaN if there are too few rows
    row_count: int


class DomainScores(NamedTuple):
    """Statistics of each domain. The last three are mean losses on its held-out rows."""

    row_counts: IndexVector
    recall: FloatVector  # the fraction of its held-out rows at which its own density is highest
    own_model: FloatVector
    unweighted_average: FloatVector
    combination: FloatVector


class CombiningRule(NamedTuple):
    """The densities, the selected weights and temperature, and the statistics of the summary."""

    densities: DomainDensities
    chosen: MixtureCandidate
    candidates: list[MixtureCandidate]
    scores: DomainScores
    target: TargetFit | None
    effective_size: float  # of the rows on which the candidates were scored
    loss_name: str
    scoring_name: str


def fit_combining_rule(
    options: MixtureOptions,
    data: DomainData,
    X_target: Table | None,
    folds: list[Fold],
    residuals: ModelResiduals,
    criterion: Criterion,
) -> CombiningRule:
    """Fit the densities and select the rule. `residuals` follows the folds' test rows."""
    density = LogisticDomainClassifier() if options.density is None else options.density
    log_densities, calibration = cross_fit_log_densities(
        density, data, folds, calibrate=options.calibrate
    )
    densities = DomainDensities.from_data(density, data)._replace(calibration=calibration)
    indices = fitting.concatenate_test_indices(folds)
    domains, criterion = data.domains[indices], criterion.take_rows(indices)
    weights = fitting.normalize_by_domain(data.weights[indices], domains)
    held_out = HeldOutRows(residuals, log_densities, domains, weights, criterion)

    target, validation_mixture = None, held_out.uniform_mixture
    if X_target is not None:
        joint = None
        if X_target.shape[0] >= _MIN_DENSITY_ROW_COUNT:
            joint = _cross_fit_with_target(density, data, X_target, folds)
        target = _fit_target_mixture(
            densities.log_sources(X_target), joint, held_out, options.alpha
        )
        validation_mixture = _shrink_target_mixture(target, held_out)
    row_weights = held_out.compute_row_weights(validation_mixture)

    candidates = _evaluate_candidates(options, target, held_out, row_weights)
    chosen = candidates[_find_first_minimum([candidate.error for candidate in candidates])]
    own_residuals = residuals[np.arange(len(domains)), domains]
    scores = DomainScores(
        np.bincount(data.domains),
        held_out.average_by_domain(log_densities.argmax(axis=1) == domains),
        held_out.average_by_domain(criterion.compute_losses(own_residuals).sum(axis=1)),
        held_out.average_by_domain(held_out.compute_errors(held_out.uniform_mixture, np.inf)),
        held_out.average_by_domain(held_out.compute_errors(chosen.mixture, chosen.temperature)),
    )
    size = fitting.compute_effective_size(row_weights)
    scoring_name = "" if criterion.scorer is None else criterion.scorer.name
    return CombiningRule(
        densities, chosen, candidates, scores, target, size, criterion.loss_name, scoring_name
    )


def compute_shares(
    log_densities: Float[np.ndarray, "row domain"],
    mixture: Float[np.ndarray, " domain"],
    temperature: float,
) -> Float[np.ndarray, "row domain"]:
    """Compute each model's weight under `discjax.combine`, in float64 and without compiling."""
    densities = special.softmax(log_densities / temperature, axis=1)
    masses = mixture * densities + DEFAULT_ETA / len(mixture) ** 2
    return masses / masses.sum(axis=1, keepdims=True)


def _evaluate_candidates(
    options: MixtureOptions, target: TargetFit | None, held_out: HeldOutRows, weights: FloatVector
) -> list[MixtureCandidate]:
    """Score the mixture that `options` requests, followed by its fallbacks."""
    temperatures = _TEMPERATURES if options.temperature is None else (options.temperature,)

    def score_candidate(
        name: str, mixture: FloatVector, temperatures: Sequence[float]
    ) -> MixtureCandidate:
        scorer = held_out.criterion.scorer
        if scorer is None:
            statistics = _score_by_loss(mixture, temperatures, held_out, weights)
        else:
            statistics = _score_by_metric(mixture, temperatures, held_out, weights, scorer)
        return MixtureCandidate(name, mixture, *statistics)

    if not isinstance(options.mixture, str):
        return [score_candidate("given", options.mixture, temperatures)]
    uniform = score_candidate("uniform", held_out.uniform_mixture, temperatures)
    if options.mixture == "uniform":
        return [uniform]

    def score_robust_candidate() -> MixtureCandidate:
        mixture = _solve_robust_mixture(held_out, uniform.temperature)
        return score_candidate("robust", mixture, [uniform.temperature])

    if target is None or options.mixture == "robust":
        # Robust weights are optimal only at the temperature at which they were fitted.
        fitted, temperatures = score_robust_candidate(), (uniform.temperature,)
    else:
        fitted = score_candidate("renyi", target.mixture, temperatures)
    if options.mixture != "auto":
        return [fitted]
    halfway = score_candidate("halfway", (fitted.mixture + uniform.mixture) / 2, temperatures)
    # A small domain has an inaccurate density and model. Only the robust weights use its errors.
    if target is not None and np.bincount(held_out.domains).min() < _MIN_DENSITY_ROW_COUNT:
        return [fitted, halfway, uniform, score_robust_candidate()]
    return [fitted, halfway, uniform]


def _score_by_loss(
    mixture: FloatVector, temperatures: Sequence[float], held_out: HeldOutRows, weights: FloatVector
) -> tuple[float, float, float, float]:
    """Return the best temperature, and its error, its gain and the gain's standard error."""
    errors = [float(weights @ held_out.compute_errors(mixture, each)) for each in temperatures]
    best = _find_first_minimum(errors)
    baseline = held_out.compute_errors(held_out.uniform_mixture, np.inf)
    reductions = baseline - held_out.compute_errors(mixture, temperatures[best])
    baseline_error = weights @ baseline or 1
    gain = weights @ reductions / baseline_error
    # The delta method for a ratio of means.
    standard_error = np.linalg.norm(weights * (reductions - gain * baseline)) / baseline_error
    return temperatures[best], errors[best], float(gain), float(standard_error)


def _score_by_metric(
    mixture: FloatVector,
    temperatures: Sequence[float],
    held_out: HeldOutRows,
    weights: FloatVector,
    scorer: scoring.Scorer,
) -> tuple[float, float, float, float]:
    """Score as `_score_by_loss` does, on a resample, since not every scorer accepts weights."""
    draw_count, labels = max(scoring.DRAW_COUNT, 4 * len(weights)), held_out.criterion.labels
    indices = scoring.sample_by_weight(weights, (np.arange(draw_count) + 0.5) / draw_count)
    y = scoring.convert_to_responses(labels, scorer.classes)["predict"]
    blocks = [indices[mask] for mask in scoring.make_jackknife_masks(indices)]

    def compute_scores(
        mixture: FloatVector, temperature: float, samples: list[IndexVector]
    ) -> FloatVector:
        predictions = labels + held_out.combine_residuals(mixture, temperature)
        if scorer.classes is not None:
            predictions = np.clip(predictions, 0, 1)  # Rounding errors can exceed this range.
        responses = scoring.convert_to_responses(predictions, scorer.classes)
        return np.array([scorer.compute_score(responses, each, y[each]) for each in samples])

    baseline = compute_scores(held_out.uniform_mixture, np.inf, [indices, *blocks])
    max_gain = scorer.compute_max_gain(baseline[0], labels[indices])
    scores = np.concatenate([compute_scores(mixture, each, [indices]) for each in temperatures])
    gains = ((scores - baseline[0]) / max_gain).tolist()
    best = _find_first_minimum([1 - gain for gain in gains])
    block_gains = (compute_scores(mixture, temperatures[best], blocks) - baseline[1:]) / max_gain
    standard_error = scoring.compute_jackknife_variance(block_gains) ** 0.5
    return temperatures[best], 1 - gains[best], gains[best], standard_error


def _find_first_minimum(errors: Sequence[float]) -> int:
    """Find the index of the first error that ties with the minimum."""
    return int(np.argmax(np.array(errors) <= min(errors) + _TIE_RTOL * abs(min(errors))))


class _TargetLogDensities(NamedTuple):
    """Cross-fitted log-densities in which the target is an additional, last domain."""

    at_sources: LogDensities  # in the order of the held-out rows
    at_target: LogDensities


def _cross_fit_with_target(
    density: Any, data: DomainData, X_target: Table, folds: list[Fold]
) -> _TargetLogDensities:
    """Cross-fit the densities with the target's rows distributed over the folds."""
    source_count, target_count, groups = len(data.domains), X_target.shape[0], data.groups
    pooled = DomainData(
        stack_rows(data.X, X_target),
        np.r_[data.domains, np.full(target_count, len(data.domain_names))],
        np.r_[data.weights, np.full(target_count, data.weights.mean())],
        [*data.domain_names, "target"],
        None if groups is None else np.r_[groups, groups.max() + 1 + np.arange(target_count)],
    )
    if len(folds) == 1:  # Every target row must be held out once, which requires two folds.
        folds = [*folds, Fold(np.arange(source_count), np.arange(0))]
    folds = fitting.append_rows_to_folds(folds, source_count + np.arange(target_count))
    log_densities, _ = cross_fit_log_densities(density, pooled, folds, calibrate=True)
    indices = fitting.concatenate_test_indices(folds)
    at_target = log_densities[np.argsort(indices)[-target_count:]]
    return _TargetLogDensities(log_densities[indices < source_count], at_target)


def _fit_target_mixture(
    log_densities: LogDensities,
    joint: _TargetLogDensities | None,
    held_out: HeldOutRows,
    alpha: float,
) -> TargetFit:
    """Fit the Renyi mixture to the sources' `log_densities` at the target's rows."""
    (row_count, domain_count), uniform = log_densities.shape, held_out.uniform_mixture
    shape = (
        choose_padded_size(row_count),
        choose_padded_size(domain_count, _MIN_PADDED_COLUMN_COUNT),
    )
    log_uniform, log_target = special.logsumexp(log_densities, b=uniform, axis=1), None
    if alpha != 1:
        if joint is None:
            raise ValueError(
                f"alpha={alpha} needs at least {_MIN_DENSITY_ROW_COUNT} rows in X_target."
            )
        log_target = pad_to_shape(
            log_uniform + compute_log_ratios(joint.at_target, uniform), shape[0]
        )
    result = fit_mixture_from_samples(
        pad_to_shape(log_densities, *shape),
        alpha,
        log_target=log_target,
        sample_weights=np.arange(shape[0]) < row_count,
        source_mask=np.arange(shape[1]) < domain_count,
        atol=1e-4,
    )
    mixture = unpad_weights(result.weights, domain_count)
    gain = np.mean(special.logsumexp(log_densities, b=mixture, axis=1) - log_uniform)
    auc = np.nan
    if joint is not None:
        auc = roc_auc_score(
            np.repeat([0, 1], list(map(len, joint))),
            compute_log_ratios(np.concatenate(joint), mixture),
            sample_weight=np.r_[held_out.compute_row_weights(mixture), np.ones(row_count)],
        )
    return TargetFit(mixture, float(gain), float(auc), row_count)


def _shrink_target_mixture(target: TargetFit, held_out: HeldOutRows) -> FloatVector:
    """Shrink the fitted mixture toward uniform, by as much as sampling noise could explain.

    Noise alone gives the fit a chi-squared likelihood ratio, so the factor is that of James and
    Stein, "Estimation with Quadratic Loss" (1961).
    """
    degrees_of_freedom = len(target.mixture) - 1
    sample_size = 1 / (1 / target.row_count + 1 / len(held_out.domains))
    shrinkage = degrees_of_freedom / max(2 * sample_size * target.gain, degrees_of_freedom)
    return (1 - shrinkage) * target.mixture + shrinkage * held_out.uniform_mixture


def _solve_robust_mixture(held_out: HeldOutRows, temperature: float) -> FloatVector:
    """Find the mixture that minimizes the maximum error over the domains."""
    domain_count = held_out.log_densities.shape[1]
    indices = _subsample_domains(held_out.domains, domain_count)
    # The solver squares these signed roots: exact for each model, and for any squared error.
    criterion, residuals = held_out.criterion.take_rows(indices), held_out.residuals[indices]
    losses = np.stack([criterion.compute_losses(each) for each in residuals.swapaxes(0, 1)], axis=1)
    residuals = np.copysign(np.sqrt(np.maximum(losses, 0)), residuals)
    # Each row's triangular factor gives the same errors with at most one output per domain.
    residuals = np.asarray(np.linalg.qr(residuals.mT, mode="r")).mT
    residuals /= np.abs(residuals).max() or 1
    row_count = choose_padded_size(len(indices))
    source_count, output_count = (
        choose_padded_size(size, _MIN_PADDED_COLUMN_COUNT) for size in residuals.shape[1:]
    )
    result = fit_robust_mixture(
        pad_to_shape(residuals, row_count, source_count, output_count),
        pad_to_shape(held_out.log_densities[indices] / temperature, row_count, source_count),
        np.zeros((row_count, output_count)),
        pad_to_shape(held_out.domains[indices], row_count),
        sample_weights=pad_to_shape(held_out.weights[indices], row_count),
        source_mask=np.arange(source_count) < domain_count,
        rtol=1e-3,
    )
    return unpad_weights(result.weights, domain_count)


def _subsample_domains(domains: IndexVector, domain_count: int) -> IndexVector:
    """Select evenly spaced rows of each domain, to bound the robust solver's time and memory."""
    max_count = max(_MAX_ROBUST_ROW_COUNT // domain_count, _MIN_ROBUST_ROWS_PER_DOMAIN)
    by_domain = (np.flatnonzero(domains == domain) for domain in range(domain_count))
    return np.concatenate(
        [x[np.linspace(0, len(x) - 1, min(len(x), max_count), dtype=int)] for x in by_domain]
    )
