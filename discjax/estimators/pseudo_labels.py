"""Pseudo-labels for the target, and the estimate of a model's gain on them.

The pseudo-labels come from a stacking ensemble of flexible models and the learner itself; see
Wolpert, "Stacked Generalization" (1992), and Breiman, "Stacked Regressions" (1996). Weights help
when the learner is misspecified, and a flexible model then predicts the target's labels better than
the learner. If the learner is the best member, the ensemble equals it, and uniform weights win.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped
from scipy.optimize import minimize, nnls
from scipy.special import softmax

from discjax.estimators import scoring
from discjax.estimators.features import GaussianNystromMap, PooledFeatures, make_forest
from discjax.estimators.fitting import Fold, concatenate_test_indices
from discjax.estimators.inputs import FloatMatrix, FloatVector, IndexVector, take_rows, to_columns
from discjax.estimators.scoring import ClassLabels, RegressionLabels, compute_jackknife_variance

# The axis "_target" runs over the target validation rows.
type TargetPredictions = Float[np.ndarray, "_fold _target _output"]
type LabelDraws = Shaped[np.ndarray, "_fold _target _draw _output"]

_LANDMARK_COUNT = 300
_RIDGE_PENALTIES = (0.003, 0.03, 0.3, 3.0)
_RIDGE_KERNELS = (("relevance", 0.3), ("relevance", 1.5), ("standard", 0.5))  # scaling, gamma
_TREE_COUNT = 40
_NOISE_SCALE_LEAF_SIZE = 15
# Prior variances of a change of the labels on the target, relative to the noise variance, and the
# probability of each. Covariate shift, the premise of reweighting, means a variance of 0.
_PRIOR_VARIANCES = np.array([0, 0.1, 0.3, 1, 3, 10])
_PRIOR_PROBABILITIES = np.array([0.75, 0.05, 0.05, 0.05, 0.05, 0.05])


class FoldPredictions(NamedTuple):
    """The predictions of one member of the ensemble, which is fitted once per fold."""

    held_out: FloatMatrix  # at the test rows, in the order of the folds
    target: TargetPredictions

    @classmethod
    def from_folds(cls, predictions: Iterable[Sequence[FloatMatrix]]) -> "FoldPredictions":
        """Combine each fold's pair of predictions: at its test rows, and at the target."""
        held_out, target = zip(*predictions, strict=True)
        return cls(np.vstack(held_out), np.stack(target))


class StackingEnsemble:
    """Flexible models and the learner, cross-fitted and combined by their held-out errors.

    The flexible models train on the source validation rows and the labeled target rows.
    `density_ratios` are those of `Overlap`, and `unweighted_model` is the fitted learner.
    """

    def __init__(
        self,
        features: PooledFeatures,
        folds: list[Fold],
        density_ratios: FloatVector,
        unweighted_model: Any,
    ) -> None:
        data = self.data = features.data
        self.features, self.unweighted_model = features, unweighted_model
        self.X_target = take_rows(data.X_target, data.target_validation_indices)
        labeled_indices = np.arange(data.source_row_count, len(data.y))
        self.row_indices = np.r_[data.source_validation_indices, labeled_indices]
        self.labels = data.labels.vectors[self.row_indices]
        # With its class weights, the learner and the other members estimate the same function.
        weights = (data.weights * data.labels.row_weights)[self.row_indices]
        self.weights = weights / weights.mean()
        # From here on, the folds index `row_indices`.
        self.folds = [
            Fold(*(np.flatnonzero(np.isin(self.row_indices, rows)) for rows in fold))
            for fold in folds
        ]
        self.test_indices = concatenate_test_indices(self.folds)
        members = [
            self._cross_fit_forest(),
            *(self._cross_fit_kernel_ridge(*kernel) for kernel in _RIDGE_KERNELS),
            self._cross_fit_learner([fold.train for fold in folds]),
        ]

        # The ratios favor source rows that resemble the target. The root lowers the variance.
        ratios = np.r_[density_ratios, np.full(len(labeled_indices), density_ratios.max())]
        self.importance_weights = (np.sqrt(ratios) * self.weights)[self.test_indices]
        test_labels = self.labels[self.test_indices]
        self.member_errors = np.stack([test_labels - member.held_out for member in members])
        weighted_errors = self.member_errors * np.sqrt(self.importance_weights)[:, None]
        self.stacking_weights = _fit_stacking_weights(weighted_errors)
        self.residuals = np.tensordot(self.stacking_weights, self.member_errors, 1)
        correction = self._estimate_label_correction()
        self.member_predictions = np.stack([member.target for member in members]) + correction
        self.means: TargetPredictions = np.tensordot(
            self.stacking_weights, self.member_predictions, 1
        )

    def predict_target(self, model: Any) -> FloatMatrix:
        """Return the model's predictions at the target validation rows, as label vectors."""
        return self.data.labels.predict_vectors(model, self.X_target)

    def draw_labels(self) -> LabelDraws:
        """Draw pseudo-labels, as label vectors, from the ensemble's predictive distribution."""
        labels = self.data.labels
        if isinstance(labels, ClassLabels):
            return self._draw_classes(labels)
        return self._draw_values(labels)

    def _draw_quantiles(self, seed_offset: int = 0) -> Float[np.ndarray, "target draw"]:
        """Draw stratified uniform numbers, which all the folds share."""
        row_count = len(self.data.target_validation_indices)
        draw_count = -(-scoring.DRAW_COUNT // row_count)
        rng = np.random.default_rng(self.data.seed + seed_offset)
        strata = rng.permuted(np.tile(np.arange(draw_count), (row_count, 1)), axis=1)
        return (strata + rng.random(strata.shape)) / draw_count

    def _draw_classes(self, labels: ClassLabels) -> Bool[np.ndarray, "fold target draw output"]:
        blocks = []
        for index, probabilities in enumerate(labels.remove_class_weights(self.means)):
            thresholds = np.cumsum(probabilities, axis=-1)[:, :, None, :-1]
            codes = np.sum(thresholds < self._draw_quantiles(index)[..., None], axis=-1)
            blocks.append(codes[..., None] == np.arange(probabilities.shape[-1]))
        return np.concatenate(blocks, axis=-1)

    def _draw_values(self, labels: RegressionLabels) -> LabelDraws:
        """Add to each location a held-out residual, rescaled to the noise at the target row."""
        test_labels, weights = self.labels[self.test_indices], self.importance_weights
        test_scales, target_scales = self._estimate_noise_scales()

        # The parameters are the members' weights, then an offset in units of the noise scale.
        def compute_residuals(parameters: FloatVector) -> FloatMatrix:
            errors = np.tensordot(parameters[:-1], self.member_errors, 1)
            return errors - parameters[-1] * test_scales

        def compute_loss(parameters: FloatVector) -> float:
            predictions = test_labels - compute_residuals(parameters)
            return np.average(labels.compute_losses(predictions, test_labels), weights=weights)

        # The location minimizes the learner's loss, so it is the learner if that is the best model.
        solution = minimize(
            compute_loss,
            np.r_[self.stacking_weights, 0],
            method="SLSQP",
            bounds=[(0, 1)] * len(self.stacking_weights) + [(None, None)],
            constraints={"type": "eq", "fun": lambda parameters: parameters[:-1].sum() - 1},
        ).x
        locations = np.tensordot(solution[:-1], self.member_predictions, 1)
        locations += solution[-1] * target_scales
        noise = compute_residuals(solution) / test_scales
        order = np.argsort(noise.sum(axis=1))
        indices = order[scoring.sample_by_weight(weights[order], self._draw_quantiles())]
        return locations[:, :, None] + target_scales[:, None] * noise[indices]

    def _estimate_noise_scales(self) -> tuple[FloatMatrix, FloatMatrix]:
        """Estimate the noise scale at the test rows, out of bag, and at the target rows."""
        X, target = self._get_tables("standard")
        X = np.hstack([X[self.test_indices], self.labels[self.test_indices] - self.residuals])
        target = np.hstack([target, self.means.mean(axis=0)])
        forest = make_forest(_TREE_COUNT, _NOISE_SCALE_LEAF_SIZE, X.shape[1], self.data.seed)
        # The square root limits the influence of outliers.
        roots = np.sqrt(np.abs(self.residuals))
        forest.set_params(bootstrap=True, oob_score=True).fit(X, roots.squeeze())
        test_scales, target_scales = (
            np.maximum(to_columns(estimates) ** 2, 1e-9)
            for estimates in (forest.oob_prediction_, forest.predict(target))
        )
        return test_scales, target_scales

    def _get_tables(self, scaling: str) -> tuple[FloatMatrix, FloatMatrix]:
        """Return the scaled features of the rows `row_indices` and of the target rows."""
        data, table = self.data, self.features.scale_columns(scaling)
        indices = np.r_[
            data.source_validation_indices, data.source_row_count + data.labeled_indices
        ]
        return table[indices], table[data.source_row_count + data.target_validation_indices]

    def _compute_held_out_error(self, member: FoldPredictions) -> float:
        errors = np.sum((member.held_out - self.labels[self.test_indices]) ** 2, axis=1)
        return float(np.average(errors, weights=self.weights[self.test_indices]))

    def _cross_fit_forest(self) -> FoldPredictions:
        data, (X, target) = self.data, self._get_tables("standard")
        tree_count = max(_TREE_COUNT // len(self.folds), 4)
        predictions = []
        for index, (train, test) in enumerate(self.folds):
            forest = make_forest(tree_count, 3, X.shape[1], data.seed + index)
            forest.fit(
                X[train], self.labels[train].squeeze(), data.weights[self.row_indices[train]]
            )
            outputs = to_columns(forest.predict(np.vstack([X[test], target])))
            if isinstance(data.labels, ClassLabels):
                # Class weights inside small leaves would underestimate a rare class.
                outputs = data.labels.apply_class_weights(outputs)
            predictions.append(np.split(outputs, [len(test)]))
        return FoldPredictions.from_folds(predictions)

    def _cross_fit_kernel_ridge(self, scaling: str, gamma: float) -> FoldPredictions:
        """Cross-fit with each penalty, and keep the one with the lowest held-out error."""
        X, target = self._get_tables(scaling)
        feature_map = GaussianNystromMap.from_table(X, _LANDMARK_COUNT, gamma, self.data.seed)
        X, target = feature_map.transform(X), feature_map.transform(target)
        by_fold = [list(self._predict_ridge_path(X, target, fold)) for fold in self.folds]
        by_penalty = map(FoldPredictions.from_folds, zip(*by_fold, strict=True))
        return min(by_penalty, key=self._compute_held_out_error)

    def _predict_ridge_path(
        self, X: FloatMatrix, target: FloatMatrix, fold: Fold
    ) -> Iterator[list[FloatMatrix]]:
        """Yield, for each penalty, the predictions at the fold's test rows and at the target."""
        labels, weights = self.labels[fold.train], self.weights[fold.train]
        mean, row_scales = np.average(labels, axis=0, weights=weights), np.sqrt(weights)[:, None]
        design = row_scales * X[fold.train]
        gram, right_side = design.T @ design, design.T @ (row_scales * (labels - mean))
        for penalty in _RIDGE_PENALTIES:
            coefficients = np.linalg.solve(gram + penalty * np.eye(len(gram)), right_side)
            yield [X[fold.test] @ coefficients + mean, target @ coefficients + mean]

    def _cross_fit_learner(self, train_indices: list[IndexVector]) -> FoldPredictions:
        """Cross-fit on each fold's full training rows. At the target, use the unweighted model."""
        data, at_target = self.data, self.predict_target(self.unweighted_model)

        def predict_held_out(train: IndexVector, test: IndexVector) -> FloatMatrix:
            if not test.size:
                return data.labels.vectors[test]
            model = data.fit_learner(data.weights, train)
            return data.labels.predict_vectors(model, take_rows(data.X, test))

        return FoldPredictions.from_folds(
            [predict_held_out(train, self.row_indices[fold.test]), at_target]
            for train, fold in zip(train_indices, self.folds, strict=True)
        )

    def _estimate_label_correction(self) -> FloatMatrix | float:
        """Fit a smooth function to the residuals on the labeled target rows, and evaluate it."""
        is_labeled = self.row_indices[self.test_indices] >= self.data.source_row_count
        if is_labeled.sum() < 2:
            return 0.0
        X, target = self._get_tables("relevance")
        feature_map = GaussianNystromMap.from_table(target, _LANDMARK_COUNT, 0.5, self.data.seed)
        design = feature_map.transform(X[self.test_indices[is_labeled]])
        coefficients = _compute_posterior_mean(design, self.residuals[is_labeled])
        return feature_map.transform(target) @ coefficients


# Maps a fitted model to its gain and the gain's variance. The gain is the fraction of the
# unweighted model's target error that the model removes.
type PseudoLabelScorer = Callable[[Any], tuple[float, float]]


def make_pseudo_label_scorer(ensemble: StackingEnsemble) -> PseudoLabelScorer:
    """Make the function that estimates gains: by the caller's scorer, or by the learner's loss."""
    labels, scorer = ensemble.data.labels, ensemble.data.scorer
    if scorer is not None:
        return _make_metric_scorer(ensemble, scorer)
    if isinstance(labels, RegressionLabels) and not labels.loss.is_squared:
        draws = ensemble.draw_labels()
        return _make_loss_scorer(
            ensemble, lambda vectors: labels.compute_losses(vectors[:, None], draws).mean(axis=2)
        )
    # The expected squared error depends on the labels only through their mean and variance.
    means, squared_residuals = ensemble.means, np.sum(ensemble.residuals**2, axis=1)
    noise = np.average(squared_residuals, weights=ensemble.importance_weights)
    weights = labels.estimate_row_weights(means) if isinstance(labels, ClassLabels) else 1.0
    return _make_loss_scorer(
        ensemble, lambda vectors: weights * (np.sum((vectors - means) ** 2, axis=2) + noise)
    )


def correct_optimism(gain: float, design_effect: float, target_row_count: int) -> float:
    """Lower the gain of nonuniform weights, which overfit the target rows if those are few."""
    return float(1 - (1 - gain) * (1 + (design_effect - 1) / target_row_count))


def _make_loss_scorer(
    ensemble: StackingEnsemble,
    compute_losses: Callable[[FloatMatrix], Float[np.ndarray, "fold target"]],
) -> PseudoLabelScorer:
    """Make a scorer from the function that gives the expected losses of predictions."""
    baseline = compute_losses(ensemble.predict_target(ensemble.unweighted_model))

    def estimate_gain(model: Any) -> tuple[float, float]:
        if not baseline.any():
            return 0.0, 0.0
        losses = compute_losses(ensemble.predict_target(model))
        ratio = losses.mean() / baseline.mean()
        influence = (losses - ratio * baseline) / baseline.mean()
        # Both samples add variance. The jackknife over the folds estimates the source's part.
        row_variance = influence.mean(axis=0).var() / influence.shape[1]
        return float(1 - ratio), row_variance + compute_jackknife_variance(influence.mean(axis=1))

    return estimate_gain


def _make_metric_scorer(ensemble: StackingEnsemble, scorer: scoring.Scorer) -> PseudoLabelScorer:
    """Make a scorer that applies the caller's `scorer` to draws of the pseudo-labels."""
    labels, draws = ensemble.data.labels, ensemble.draw_labels()
    fold_count, row_count, draw_count, output_count = draws.shape
    indices = np.repeat(np.arange(row_count), draw_count)
    by_fold = [labels.decode_vectors(fold.reshape(-1, output_count)) for fold in draws]
    y = np.stack([scoring.convert_to_responses(x, labels.classes)["predict"] for x in by_fold])
    # A score need not be a mean over rows, so the rows' variance requires a jackknife too.
    interleaved_y = y[np.arange(len(indices)) % fold_count, np.arange(len(indices))]
    samples = [(indices, fold_y) for fold_y in y]
    samples += [(indices[x], interleaved_y[x]) for x in scoring.make_jackknife_masks(indices)]

    def compute_scores(model: Any) -> FloatVector:
        responses = scoring.collect_responses(model, ensemble.X_target)
        return np.array([scorer.compute_score(responses, *sample) for sample in samples])

    baseline = compute_scores(ensemble.unweighted_model)
    baseline_score = float(baseline[:fold_count].mean())
    max_gain = scorer.compute_max_gain(baseline_score, by_fold[0].astype(np.float64))

    def estimate_gain(model: Any) -> tuple[float, float]:
        gains = (compute_scores(model) - baseline) / max_gain
        fold_gains, block_gains = np.split(gains, [fold_count])
        variance = compute_jackknife_variance(fold_gains) + compute_jackknife_variance(block_gains)
        return float(fold_gains.mean()), variance

    return estimate_gain


def _fit_stacking_weights(
    errors: Float[np.ndarray, "member row output"],
) -> Float[np.ndarray, " member"]:
    """Find the convex combination of the members with the lowest squared error."""
    design = errors.reshape(len(errors), -1).T
    design = design / (np.linalg.norm(design, axis=0).min() or 1)
    # The error is homogeneous, so a soft constraint on the sum changes only the solution's scale.
    solution = nnls(np.vstack([design, np.ones(len(errors))]), np.r_[np.zeros(len(design)), 1])[0]
    return solution / solution.sum()


def _compute_posterior_mean(
    design: Float[np.ndarray, "row feature"], residuals: Float[np.ndarray, "row output"]
) -> Float[np.ndarray, "feature output"]:
    """Fit Bayesian linear regression, averaged over the priors: a few labels cannot select one."""
    left, singular_values, right = np.linalg.svd(design, full_matrices=False)
    projected = left.T @ residuals
    signal = _PRIOR_VARIANCES[:, None] * singular_values**2
    unexplained = np.sum(residuals**2) - (signal / (1 + signal)) @ np.sum(projected**2, axis=1)
    output_count = max(np.linalg.matrix_rank(residuals), 1)  # One-hot columns are dependent.
    deviance = len(design) * np.log(np.maximum(unexplained, 1e-300)) + np.log1p(signal).sum(axis=1)
    posterior = softmax(np.log(_PRIOR_PROBABILITIES) - output_count * deviance / 2)
    shrinkage = posterior @ (_PRIOR_VARIANCES[:, None] * singular_values / (1 + signal))
    return right.T @ (shrinkage[:, None] * projected)
