"""The search over weightings of the source: diagnose the shift, fit candidates, keep the best.

The weights minimize the discrepancy of Cortes and Mohri, "Domain Adaptation and Sample Bias
Correction Theory and Algorithm for Regression" (2014).
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from discjax.core.linalg import Matrix, RowVector, Scalar
from discjax.core.size_buckets import (
    choose_padded_size,
    pad_to_shape,
    repeat_last_row,
    unpad_weights,
)
from discjax.estimators.domain_classifier import Overlap, find_separating_columns, measure_overlap
from discjax.estimators.features import PooledFeatures, compute_importances, compute_kernel_features
from discjax.estimators.fitting import TrainingData, compute_effective_size
from discjax.estimators.inputs import FloatMatrix, FloatVector, IndexVector
from discjax.estimators.pseudo_labels import (
    PseudoLabelScorer,
    StackingEnsemble,
    correct_optimism,
    make_pseudo_label_scorer,
)
from discjax.estimators.summary import Candidate, Summary
from discjax.single_source.data import Moments
from discjax.single_source.minimize import minimize_discrepancy
from discjax.single_source.solvers.first_order import DualGradient

_MIN_SOURCE_ROW_COUNT = 40
_MIN_TARGET_ROW_COUNT = 6
_REPORTED_COLUMN_COUNT = 5
_STANDARD_ERROR_PENALTY = 0.5  # the number of standard errors subtracted from each estimated gain
_TARGET_ROW_WEIGHTS = (3, 10, 30, 100)  # of a labeled target row, relative to a source row
_MIN_CLASS_WEIGHT_FRACTION = 0.05
_MIN_PADDED_COLUMN_COUNT = 32
_DISCREPANCY_RTOL = 1e-4  # relative to the initial discrepancy
_MIN_WEIGHT_CHANGE = 0.01  # in the 1-norm; a smaller change does not justify fitting a model


class OverlapWarning(UserWarning):
    """The target lies outside the source, so the source's rows were not reweighted."""


class WeightingOptions(NamedTuple):
    """The validated parameters of a reweighted estimator. A tuple holds the values to search."""

    kernels: tuple[Any, ...]
    scalings: tuple[str | None, ...]
    min_effective_fractions: tuple[float | None, ...]  # in descending order
    searches_fraction: bool  # If so, uniform weights are a candidate too.
    max_weight_ratio: float | None
    rank: int | None
    match_means: bool
    min_overlap: float
    target_share: float | None  # None to search
    columns: Any
    cv: Any


class Weighting(NamedTuple):
    """Source weights that sum to 1, and their statistics before a model is fitted."""

    weights: FloatVector
    design_effect: float  # the factor by which they reduce the effective sample size
    candidate: Candidate


class FittedCandidate(NamedTuple):
    """A fitted model, its source weights, which sum to 1, and its statistics."""

    model: Any
    weights: FloatVector
    candidate: Candidate


class ShiftDiagnosis(NamedTuple):
    """The features to continue with, and any reason to keep the weights uniform."""

    matching_features: PooledFeatures
    learner_features: PooledFeatures
    overlap: Overlap | None  # None if there are too few rows
    skip_reason: str
    ignored_columns: tuple[str, ...] = ()


def select_weights(
    matching_features: PooledFeatures,
    learner_features: PooledFeatures,
    options: WeightingOptions,
    groups: Any,
) -> tuple[FittedCandidate, Summary]:
    """Select weights that match `matching_features`, for a learner of `learner_features`."""
    data, shifted_columns = matching_features.data, _find_shifted_columns(matching_features)
    diagnosis = diagnose_shift(matching_features, learner_features, options)
    features = diagnosis.matching_features.drop_columns(matching_features.unmatchable_names)
    overlap = diagnosis.overlap
    skip_reason = diagnosis.skip_reason if options.searches_fraction else ""

    settings = list(product(options.kernels, options.scalings))
    kernel, scaling = settings[0]
    problem = _MatchingProblem.from_features(features, kernel, scaling, options)
    if options.searches_fraction:
        initial, settings = problem.make_uniform_weighting(), [] if skip_reason else settings
    else:
        (initial,), settings = problem.generate_weightings(), settings[1:]

    search, target_shares = CandidateSearch(data), _list_target_shares(data, options)
    if overlap is None or (not settings and len(target_shares) == 1):
        search.evaluate_candidate(initial, target_shares[0])
    else:
        search.enable_scoring(diagnosis.learner_features, overlap, options.cv, groups)
        for target_share in target_shares:
            search.evaluate_candidate(initial, target_share)
        origin = search.best.candidate
        for kernel, scaling in settings:
            if kernel is not problem.kernel or scaling != problem.scaling:
                problem = _MatchingProblem.from_features(features, kernel, scaling, options)
            search.evaluate_path(problem.generate_weightings(), origin)
    return search.best, Summary(
        chosen=search.best.candidate,
        reason=search.describe_selection(skip_reason),
        candidates=tuple(search.candidates),
        num_source=data.source_row_count,
        overlap=np.nan if overlap is None else overlap.coverage,
        auc=np.nan if overlap is None else overlap.auc,
        shifted_columns=shifted_columns,
        ignored_columns=diagnosis.ignored_columns,
        scoring=data.labels.loss_name if data.scorer is None else data.scorer.name,
    )


def diagnose_shift(
    features: PooledFeatures, learner_features: PooledFeatures, options: WeightingOptions
) -> ShiftDiagnosis:
    """Measure the overlap, without any column that separates the domains but is uninformative."""
    data, min_overlap = features.data, options.min_overlap
    if (
        _count_effective_source_rows(learner_features) < _MIN_SOURCE_ROW_COUNT
        or len(data.target_validation_indices) < _MIN_TARGET_ROW_COUNT
    ):
        skip_reason = (
            f"Evaluating weights requires at least {_MIN_SOURCE_ROW_COUNT} effective source rows"
            f" and {_MIN_TARGET_ROW_COUNT} target rows."
        )
        return ShiftDiagnosis(features, learner_features, None, skip_reason)

    overlap = measure_overlap(features)
    ignored: tuple[str, ...] = ()
    if options.searches_fraction and overlap.coverage < min_overlap and options.columns is None:
        ignored = tuple(
            features.names[i] for i in _find_uninformative_columns(features, min_overlap)
        )
    if ignored:
        is_shared, features = features is learner_features, features.drop_columns(ignored)
        learner_features = features if is_shared else learner_features.drop_columns(ignored)
        overlap = measure_overlap(features)

    skip_reason = ""
    if not overlap.has_shift:
        skip_reason = "The target is indistinguishable from the source: no shift was detected."
    elif overlap.coverage < min_overlap:
        skip_reason = (
            f"Source and target barely overlap: the source covers {overlap.coverage:.0%} of the"
            f" target's rows, below min_overlap={min_overlap:g}, so the weights stay uniform. The"
            f" most shifted column is {next(iter(_find_shifted_columns(features)))}. Check that"
            " X_target was prepared as X was, or pass the columns to match as columns=[...]."
        )
        if options.searches_fraction and not data.labeled_indices.size:
            warnings.warn(skip_reason, OverlapWarning, stacklevel=4)
    return ShiftDiagnosis(features, learner_features, overlap, skip_reason, ignored)


class CandidateSearch:
    """Scores fitted models and keeps the best. At most one other candidate's model is in memory.

    A new type of candidate needs only to fit its model and pass it to `add_candidate`.
    """

    best: FittedCandidate

    def __init__(self, data: TrainingData) -> None:
        self.data = data
        self.candidates: list[Candidate] = []
        self.scorer: PseudoLabelScorer | None = None
        self.unweighted_model: Any = None

    def enable_scoring(
        self, learner_features: PooledFeatures, overlap: Overlap, cv: Any, groups: Any
    ) -> None:
        """Fit the unweighted model and the pseudo-labels, by which later candidates are scored."""
        folds = self.data.make_folds(cv, groups)
        self.unweighted_model = self.data.fit_learner(self.data.weights)
        self.scorer = make_pseudo_label_scorer(
            StackingEnsemble(learner_features, folds, overlap.density_ratios, self.unweighted_model)
        )

    def evaluate_path(self, path: Iterator[Weighting], origin: Candidate) -> None:
        """Evaluate increasingly nonuniform weightings, and stop once the gain decreases."""
        max_gain = origin.gain
        for weighting in path:
            candidate = self.evaluate_candidate(weighting, origin.target_share)
            if candidate.gain + _STANDARD_ERROR_PENALTY * candidate.standard_error < max_gain:
                return
            max_gain = max(max_gain, candidate.gain)

    def evaluate_candidate(self, weighting: Weighting, target_share: float) -> Candidate:
        """Fit the learner with these weights, and add it to the candidates."""
        data, candidate = self.data, replace(weighting.candidate, target_share=target_share)
        if candidate.kernel is not None or target_share != _compute_pooled_share(data):
            labeled_count = len(data.labeled_indices)
            target_weights = np.full(labeled_count, target_share / max(labeled_count, 1))
            weights = np.r_[(1 - target_share) * weighting.weights, target_weights]
            # With the caller's total weight, the learner's regularization is unchanged.
            model = data.fit_learner(data.weights.sum() * weights)
        elif (model := self.unweighted_model) is None:
            model = data.fit_learner(data.weights)
        return self.add_candidate(model, weighting._replace(candidate=candidate))

    def add_candidate(self, model: Any, weighting: Weighting) -> Candidate:
        """Estimate a fitted model's gain, record it, and keep the model if it is the best."""
        candidate = weighting.candidate
        if self.scorer is not None:
            gain, variance = self.scorer(model)
            target_row_count = len(self.data.target_validation_indices)
            gain = correct_optimism(gain, weighting.design_effect, target_row_count)
            candidate = replace(candidate, gain=gain, standard_error=float(np.sqrt(variance)))
        if not self.candidates or _penalize_gain(candidate) > _penalize_gain(self.best.candidate):
            self.best = FittedCandidate(model, weighting.weights, candidate)
        self.candidates.append(candidate)
        return candidate

    def describe_selection(self, skip_reason: str) -> str:
        """State why the best candidate was selected."""
        selected = self.best.candidate
        if self.scorer is None:
            return skip_reason or "The parameters fix this choice."
        if self.best.model is self.unweighted_model:
            reason = "No candidate is expected to beat the unweighted model."
        else:
            reason = (
                f"It has the best estimated gain of {len(self.candidates)} candidates, allowing for"
                f" error: {selected.gain:.1%} +- {selected.standard_error:.1%} of the target error."
            )
        if self.data.labeled_indices.size:
            reason += " The unweighted model pools the source and the labeled target rows."
        return f"{skip_reason} {reason}".strip()


class _MatchingProblem(NamedTuple):
    """Discrepancy minimization under one kernel and one scaling.

    The target enters only by its moments, so its row count is part of no compiled shape.
    """

    data: TrainingData
    options: WeightingOptions
    kernel: Any
    scaling: str | None
    source: FloatMatrix
    target_mean: FloatVector
    target_covariance: FloatMatrix
    reference: FloatVector  # the source's sample weights, normalized to sum to 1

    @classmethod
    def from_features(
        cls, features: PooledFeatures, kernel: Any, scaling: str | None, options: WeightingOptions
    ) -> "_MatchingProblem":
        """Compute the kernel features of the source, and the moments of the target's."""
        data, table = features.data, features.scale_columns(scaling)
        table = compute_kernel_features(
            table, data, kernel, options.rank, match_means=options.match_means
        )
        source, target = np.split(table, [data.source_row_count])
        mean = target.mean(axis=0)
        covariance = (target - mean).T @ (target - mean) / len(target)
        reference = data.source_weights / data.source_weights.sum()
        return cls(data, options, kernel, scaling, source, mean, covariance, reference)

    def make_uniform_weighting(self) -> Weighting:
        """Return the caller's own weights as a candidate."""
        discrepancy = self._compute_discrepancy(self.reference)
        candidate = Candidate(compute_effective_size(self.reference), discrepancy, discrepancy)
        return Weighting(self.reference, 1.0, candidate)

    def generate_weightings(self) -> Iterator[Weighting]:
        """Lazily solve for each ``min_effective_fraction``, and skip near-duplicate solutions."""
        initial_discrepancy = self._compute_discrepancy(self.reference)
        previous = np.zeros(len(self.source))
        for fraction, solution in self._generate_solutions(initial_discrepancy):
            if np.abs(solution - previous).sum() < _MIN_WEIGHT_CHANGE:
                continue
            previous, weights = solution, self._retain_classes(solution)
            size, discrepancy = compute_effective_size(weights), self._compute_discrepancy(weights)
            candidate = Candidate(
                size, initial_discrepancy, discrepancy, self.kernel, self.scaling, fraction
            )
            yield Weighting(weights, self._compute_design_effect(weights), candidate)

    def _generate_solutions(
        self, initial_discrepancy: float
    ) -> Iterator[tuple[float | None, FloatVector]]:
        """Yield each fraction with its weights: certified if fixed, and approximate in a search."""
        fractions, max_ratio = self.options.min_effective_fractions, self.options.max_weight_ratio
        if not self.options.searches_fraction:
            source, target, reference = self._pad_inputs(self.source.shape[1])
            result = minimize_discrepancy(
                source,
                target,
                source_weights=reference,
                min_effective_fraction=fractions[0],
                max_weight_ratio=max_ratio,
            )
            yield fractions[0], self._unpad_solution(result.weights)
            return
        padded = jax.device_put(
            self._pad_inputs(max(self.source.shape[1], _MIN_PADDED_COLUMN_COUNT))
        )
        solution, atol = padded[-1], _DISCREPANCY_RTOL * initial_discrepancy
        for fraction in fractions:
            solution = _solve_approximately(*padded, fraction, max_ratio, solution, atol)
            weights = self._unpad_solution(solution)
            yield fraction, weights
            if fraction and fraction * self._compute_design_effect(weights) < 0.9:
                return  # The constraint is inactive, so lower fractions give the same weights.

    def _compute_discrepancy(self, weights: FloatVector) -> float:
        """Compute the spectral norm of the difference of the second moments."""
        source_moment = (self.source.T * (weights / weights.sum())) @ self.source
        target_moment = self.target_covariance + np.outer(self.target_mean, self.target_mean)
        return float(np.abs(np.linalg.eigvalsh(target_moment - source_moment)).max())

    def _compute_design_effect(self, weights: FloatVector) -> float:
        row_mask = self.reference > 0
        return float(np.sum(weights[row_mask] ** 2 / self.reference[row_mask]))

    def _retain_classes(self, weights: FloatVector) -> FloatVector:
        """Give each class a minimum weight, since a learner may drop a class that has none."""
        adjusted = weights.copy()
        for indices in self.data.labels.class_indices:
            indices = indices[indices < len(weights)]
            minimum = _MIN_CLASS_WEIGHT_FRACTION * self.reference[indices]
            if adjusted[indices].sum() < minimum.sum():
                adjusted[indices] = np.maximum(adjusted[indices], minimum)
        return adjusted * (weights.sum() / adjusted.sum())

    def _pad_inputs(self, column_count: int) -> tuple[FloatMatrix, Moments, FloatVector]:
        row_count = choose_padded_size(len(self.source))
        source = repeat_last_row(
            pad_to_shape(self.source, len(self.source), column_count), row_count
        )
        target = Moments(
            pad_to_shape(self.target_mean, column_count),
            pad_to_shape(self.target_covariance, column_count, column_count),
        )
        return source, target, pad_to_shape(self.reference, row_count)

    def _unpad_solution(self, solution: RowVector | FloatVector) -> FloatVector:
        weights = unpad_weights(solution, len(self.source))
        if not np.isfinite(weights).all():
            raise ValueError(f"The features overflow {solution.dtype}: use scaling='standard'.")
        return weights


@jax.jit
def _solve_approximately(
    source: Matrix,
    target: Moments,
    reference: RowVector,
    min_effective_fraction: Scalar,
    max_weight_ratio: Scalar | None,
    initial_weights: RowVector,
    atol: Scalar,
) -> RowVector:
    """Run a few steps of the solver that compiles fastest. A candidate need not be optimal."""
    return minimize_discrepancy(
        source,
        target,
        source_weights=reference,
        min_effective_fraction=min_effective_fraction,
        max_weight_ratio=max_weight_ratio,
        init=initial_weights,
        rtol=2e-2,
        atol=atol,
        max_steps=50,
        solver=DualGradient(),
    ).weights


def _penalize_gain(candidate: Candidate) -> float:
    return candidate.gain - _STANDARD_ERROR_PENALTY * candidate.standard_error


def _compute_pooled_share(data: TrainingData) -> float:
    """Compute the labeled target rows' fraction of the weight, without any reweighting."""
    return float(data.weights[data.source_row_count :].sum() / data.weights.sum())


def _list_target_shares(data: TrainingData, options: WeightingOptions) -> list[float]:
    """List the values of ``target_share`` to evaluate, starting with the pooled one."""
    pooled = _compute_pooled_share(data)
    if not data.labeled_indices.size:
        return [pooled]
    if options.target_share is not None:
        return [options.target_share]
    return [pooled, *(ratio * pooled / (1 + (ratio - 1) * pooled) for ratio in _TARGET_ROW_WEIGHTS)]


def _count_effective_source_rows(features: PooledFeatures) -> float:
    """Compute the source's effective size, without duplicates that would leak between folds."""
    data, indices = features.data, features.data.source_validation_indices
    size = compute_effective_size(data.source_weights / data.source_weights.max())
    table = features.standardized[indices].astype(np.float32)
    distinct_count = len(np.unique(np.hstack([table, data.labels.vectors[indices]]), axis=0))
    # Rows of a few categories coincide by chance, but then they outnumber their columns.
    has_duplicates = distinct_count < np.count_nonzero(np.ptp(table, axis=0))
    return min(size, distinct_count) if has_duplicates else size


def _find_uninformative_columns(features: PooledFeatures, min_overlap: float) -> IndexVector:
    """Find the separating columns that predict the label little better than permuted copies."""
    data, indices = features.data, find_separating_columns(features, min_overlap)
    if not 0 < len(indices) < len(features.names):
        return indices[:0]
    table = features.raw[data.source_validation_indices]
    table = table - table.mean(axis=0)  # Trees work in float32, too coarse for a timestamp.
    permuted = np.random.default_rng(data.seed).permutation(table[:, indices])
    importances = compute_importances(data, np.hstack([table, permuted]))
    return indices[importances[indices] <= 2 * importances[table.shape[1] :] + 0.01]


def _find_shifted_columns(features: PooledFeatures) -> dict[str, float]:
    """Return the largest mean shifts by column name, in descending order of magnitude."""
    shifts = features.mean_shifts
    order = np.argsort(-np.abs(shifts), kind="stable")[:_REPORTED_COLUMN_COUNT]
    return {features.names[index]: float(shifts[index]) for index in order}
