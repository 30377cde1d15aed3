"""The criteria that rank candidates: the learner's own loss and class weights, or a scorer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Integer, Shaped
from scipy.special import xlogy
from sklearn import linear_model, svm
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.model_selection import ParameterGrid
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from discjax.estimators.inputs import (
    FloatArray,
    FloatMatrix,
    FloatVector,
    IndexVector,
    Table,
    add_error_note,
    get_nested_learners,
    get_parameters,
    split_pipeline,
    to_columns,
)

type Responses = dict[str, Any]  # the output of each prediction method, by the method's name
type Classes = list[np.ndarray]  # the sorted classes of each output

DRAW_COUNT = 32_000  # the minimum size of a sample that represents a weighted distribution
JACKKNIFE_BLOCK_COUNT = 8
_RESPONSE_METHODS = ("predict", "predict_proba", "decision_function")
_LOSS_PARAMETERS = ("loss", "criterion", "strategy")
_LOSS_BY_CLASS = {
    linear_model.GammaRegressor: "gamma",
    linear_model.HuberRegressor: "huber",
    linear_model.PoissonRegressor: "poisson",
    linear_model.QuantileRegressor: "quantile",
    linear_model.TweedieRegressor: "tweedie",
    svm.NuSVR: "absolute_error",
    svm.SVR: "epsilon_insensitive",
}


def _compute_squared_error(predictions: FloatArray, labels: FloatArray, _: float) -> FloatArray:
    return (predictions - labels) ** 2


def _compute_absolute_error(
    predictions: FloatArray, labels: FloatArray, epsilon: float
) -> FloatArray:
    return np.maximum(np.abs(predictions - labels) - epsilon, 0)


def _compute_pinball_loss(
    predictions: FloatArray, labels: FloatArray, quantile: float
) -> FloatArray:
    return (labels - predictions) * (quantile - (labels < predictions))


def _compute_deviance(predictions: FloatArray, labels: FloatArray, power: float) -> FloatArray:
    """Compute half the Tweedie deviance."""
    means = np.maximum(predictions, 1e-12)
    if power == 1:
        return xlogy(labels, labels / means) - labels + means
    if power == 2:
        return np.log(means / labels) + labels / means - 1
    return (
        np.maximum(labels, 0) ** (2 - power) / ((1 - power) * (2 - power))
        - labels * means ** (1 - power) / (1 - power)
        + means ** (2 - power) / (2 - power)
    )


@dataclass(frozen=True)
class Loss:
    """An elementwise loss. It applies after the transformer of a TransformedTargetRegressor."""

    name: str = "squared error"
    function: Callable[[FloatArray, FloatArray, float], FloatArray] = _compute_squared_error
    parameter: float = 0.0
    transformer: Any = field(default=None, compare=False)

    @property
    def is_squared(self) -> bool:
        """Whether the loss is the squared error of the transformed labels."""
        return self.function is _compute_squared_error

    def __call__(self, predictions: FloatArray, labels: FloatArray) -> FloatArray:
        return self.function(predictions, labels, self.parameter)

    def transform(self, y: Any) -> FloatMatrix:
        """Convert labels or predictions to the units of the loss, with one column per output."""
        columns = to_columns(y).astype(np.float64)
        if self.transformer is None:
            return columns
        return to_columns(self.transformer.transform(columns))

    def inverse_transform(self, columns: FloatMatrix) -> FloatMatrix:
        """Convert columns in the units of the loss to the units of the labels."""
        if self.transformer is None:
            return columns
        return to_columns(self.transformer.inverse_transform(columns))


class RegressionLabels:
    """Regression labels as vectors. Each output is standardized, as in scikit-learn's score."""

    classes = None

    def __init__(self, y: np.ndarray, learner: Any) -> None:
        self.loss = find_loss([learner], y)
        self.loss_name = self.loss.name
        columns = self.loss.transform(y)
        self.mean, deviation = columns.mean(axis=0), columns.std(axis=0)
        self.deviation = np.where(deviation > 0, deviation, 1)
        self.vectors = self._encode_labels(y)
        self.class_indices: list[IndexVector] = []
        self.row_weights = np.ones(len(y))
        baseline_loss = self.loss(self.mean, columns).mean(axis=0)
        self._loss_scale = np.where(baseline_loss > 0, baseline_loss, 1)
        # A deviance is defined only for labels and predictions with the sign of these labels.
        self._minimum = np.where(columns.min(axis=0) >= 0, columns.min(axis=0) / 2, -np.inf)

    def predict_vectors(self, model: Any, X: Table) -> FloatMatrix:
        """Return the model's predictions in the units of `vectors`."""
        return self._encode_labels(model.predict(X))

    def compute_losses(self, predictions: FloatArray, labels: FloatArray) -> FloatArray:
        """Compute the loss between vectors, summed over the outputs."""
        losses = self.loss(self.mean + self.deviation * predictions, self._restore_scale(labels))
        return np.sum(losses / self._loss_scale, axis=-1)

    def decode_vectors(self, vectors: FloatMatrix) -> FloatMatrix:
        """Convert vectors to the units of y."""
        return self.loss.inverse_transform(self._restore_scale(vectors))

    def _restore_scale(self, vectors: FloatArray) -> FloatArray:
        return np.maximum(self.mean + self.deviation * vectors, self._minimum)

    def _encode_labels(self, y: Any) -> FloatMatrix:
        return (self.loss.transform(y) - self.mean) / self.deviation


class ClassLabels:
    """One-hot class labels. Their squared error is the Brier score, or twice the error rate."""

    def __init__(self, y: np.ndarray, learner: Any, weights: FloatVector) -> None:
        check_classification_targets(y)
        self.classes = find_classes(y)
        self.vectors = encode_one_hot(y, self.classes)
        self.class_indices = [np.flatnonzero(column) for column in self.vectors.T]
        self.class_weights = find_class_weights([learner], self.classes, weights @ self.vectors)
        self.row_weights = compute_row_class_weights(self.vectors, self.class_weights)
        has_probabilities = len(self.classes) == 1 and hasattr(learner, "predict_proba")
        self.loss_name = ("" if self.class_weights is None else "class-weighted ") + (
            "Brier score" if has_probabilities else "error rate"
        )

    def predict_vectors(self, model: Any, X: Table) -> FloatMatrix:
        """Return the model's probabilities if it has them, or else its one-hot predictions."""
        if len(self.classes) == 1 and hasattr(model, "predict_proba"):
            return model.predict_proba(X) @ encode_one_hot(model.classes_, self.classes)
        return encode_one_hot(model.predict(X), self.classes)

    def decode_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return `vectors` unchanged: a `Scorer` takes one-hot rows."""
        return vectors

    def apply_class_weights(self, probabilities: FloatMatrix) -> FloatMatrix:
        """Convert class probabilities to those that a fit with `row_weights` estimates."""
        if self.class_weights is None:
            return probabilities
        masses = np.maximum(probabilities * self.class_weights, 1e-12)
        return np.hstack(self._normalize_outputs(masses))

    def remove_class_weights(self, estimates: FloatArray) -> list[FloatArray]:
        """Convert the estimates of a fit with `row_weights` to each output's probabilities."""
        masses = np.clip(estimates, 1e-12, 1)
        if self.class_weights is not None:
            masses = masses / np.where(self.class_weights > 0, self.class_weights, np.inf)
        return self._normalize_outputs(masses)

    def estimate_row_weights(self, estimates: FloatArray) -> FloatArray | float:
        """Compute the expected class weight of rows with these estimates."""
        if self.class_weights is None:
            return 1.0
        weights = split_outputs(self.class_weights, self.classes)
        pairs = zip(self.remove_class_weights(estimates), weights, strict=True)
        return np.prod([probabilities @ each for probabilities, each in pairs], axis=0)

    def _normalize_outputs(self, masses: FloatArray) -> list[FloatArray]:
        blocks = split_outputs(masses, self.classes)
        return [block / block.sum(axis=-1, keepdims=True) for block in blocks]


class Scorer(NamedTuple):
    """Applies a scikit-learn scorer to predictions that are already computed."""

    name: str
    function: Callable[..., float]
    classes: Classes | None = None  # None for regression

    @classmethod
    def from_scoring(cls, scoring: Any) -> "Scorer | None":
        """Validate the parameter `scoring`. Return None if it is None."""
        if scoring is None:
            return None
        is_known_name = isinstance(scoring, str) and scoring in get_scorer_names()
        if not callable(scoring) and not is_known_name:
            raise ValueError(
                "scoring must be None, a name from sklearn.metrics.get_scorer_names() or a scorer,"
                f" not {scoring!r}."
            )
        name = getattr(scoring, "__name__", None) or str(scoring)
        return cls(name, check_scoring(scoring=scoring))

    def compute_score(self, responses: Responses, indices: IndexVector, y: np.ndarray) -> float:
        """Score the responses at the rows `indices`, whose labels are y."""
        with add_error_note("scoring is applied to stored predictions, so it receives X=None."):
            return float(self.function(_StoredPredictor(responses, indices, self.classes), None, y))

    def compute_max_gain(self, baseline_score: float, labels: FloatMatrix) -> float:
        """Compute the distance from a score to that of exact predictions: the unit of a gain."""
        if not np.isfinite(baseline_score):
            raise ValueError(f"scoring must return a finite number, not {baseline_score}.")
        exact = convert_to_responses(labels, self.classes)
        best_score = self.compute_score(exact, np.arange(len(labels)), exact["predict"])
        distance = abs(best_score - baseline_score)
        return distance if 0 < distance < np.inf else 1.0


def find_loss(estimators: Sequence[Any], y: np.ndarray) -> Loss:
    """Find the loss that the regressors minimize, or the squared error if their losses differ."""
    losses = [_find_learner_loss(split_pipeline(estimator)[1], y) for estimator in estimators]
    return losses[0] if len(set(losses)) == 1 else Loss()


def find_class_weights(
    estimators: Sequence[Any], classes: Classes, counts: FloatVector
) -> FloatVector | None:
    """Find the classifiers' ``class_weight`` for one-hot columns with the totals `counts`."""
    setting = _find_class_weight_setting(estimators)
    if setting is None:
        return None
    if isinstance(setting, str):  # "balanced" or "balanced_subsample"
        return np.divide(counts.max(), counts, out=np.ones(len(counts)), where=counts > 0)
    settings = setting if isinstance(setting, list) else [setting] * len(classes)
    by_output = zip(settings, classes, strict=False)
    return np.array([each.get(name, 1.0) for each, names in by_output for name in names], float)


def compute_row_class_weights(
    one_hot_labels: FloatMatrix, class_weights: FloatVector | None
) -> FloatVector:
    """Compute each row's weight: the product of its classes' weights over the outputs."""
    if class_weights is None:
        return np.ones(len(one_hot_labels))
    return np.prod(np.where(one_hot_labels > 0, class_weights, 1), axis=1)


def find_classes(y: np.ndarray) -> Classes:
    """Find the sorted classes of each output."""
    return [np.unique(column) for column in to_columns(y).T]


def encode_one_hot(y: Any, classes: Classes) -> FloatMatrix:
    """Encode labels with one indicator column for each class of each output."""
    outputs = zip(to_columns(y).T, classes, strict=True)
    return np.hstack([output[:, None] == names for output, names in outputs], dtype=float)


def split_outputs(columns: np.ndarray, classes: Classes) -> list[np.ndarray]:
    """Split the last axis into the one-hot columns of each output."""
    return np.split(columns, np.cumsum(list(map(len, classes)))[:-1], axis=-1)


def collect_responses(model: Any, X: Table) -> Responses:
    """Call each prediction method that the model has."""
    return {name: getattr(model, name)(X) for name in _RESPONSE_METHODS if hasattr(model, name)}


def convert_to_responses(
    columns: Shaped[np.ndarray, "row output"], classes: Classes | None
) -> Responses:
    """Return the responses of a model that predicts these values or class probabilities."""
    if classes is None:
        return {"predict": columns[:, 0] if columns.shape[1] == 1 else columns}
    blocks = split_outputs(columns, classes)
    labels = [names[block.argmax(axis=1)] for names, block in zip(classes, blocks, strict=True)]
    if len(blocks) > 1:
        return {"predict": np.column_stack(labels), "predict_proba": blocks}
    decisions = columns[:, 1] if columns.shape[1] == 2 else columns
    return {"predict": labels[0], "predict_proba": columns, "decision_function": decisions}


def sample_by_weight(weights: FloatVector, quantiles: FloatArray) -> Integer[np.ndarray, "..."]:
    """Find the indices at which the cumulative fraction of `weights` reaches `quantiles`."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, quantiles * cumulative[-1])


def make_jackknife_masks(indices: IndexVector) -> list[np.ndarray]:
    """Make one mask over `indices` per jackknife block, which excludes the rows of that block."""
    return [indices % JACKKNIFE_BLOCK_COUNT != block for block in range(JACKKNIFE_BLOCK_COUNT)]


def compute_jackknife_variance(estimates: FloatVector) -> float:
    """Estimate a statistic's variance from its values with each block of rows left out.

    See Efron, "The Jackknife, the Bootstrap and Other Resampling Plans" (1982).
    """
    finite = estimates[np.isfinite(estimates)]
    return float((len(finite) - 1) * finite.var()) if finite.size else 0.0


def _find_learner_loss(learner: Any, y: np.ndarray) -> Loss:
    parameters = get_parameters(learner)
    names = [name for cls, name in _LOSS_BY_CLASS.items() if isinstance(learner, cls)]
    names += [parameters[key] for key in _LOSS_PARAMETERS if isinstance(parameters.get(key), str)]
    match names[0] if names else None:
        case "quantile":
            quantile = parameters.get("quantile", parameters.get("alpha", 0.5))
            return Loss(f"pinball loss at quantile {quantile}", _compute_pinball_loss, quantile)
        case "absolute_error" | "median" | "huber":
            return Loss("absolute error", _compute_absolute_error)
        case "epsilon_insensitive":
            epsilon = parameters.get("epsilon", 0.0)
            return Loss("epsilon-insensitive error", _compute_absolute_error, epsilon)
        case "poisson":
            return Loss("Poisson deviance", _compute_deviance, 1)
        case "gamma":
            return Loss("gamma deviance", _compute_deviance, 2)
        case "tweedie" if parameters.get("power"):
            return Loss("Tweedie deviance", _compute_deviance, parameters["power"])
    loss = find_loss(_get_final_learners(learner), y)
    if not isinstance(learner, TransformedTargetRegressor):
        return loss
    fitted = clone(learner).set_params(regressor=DummyRegressor()).fit(np.zeros((len(y), 1)), y)
    return replace(loss, name=f"{loss.name} of the transformed y", transformer=fitted.transformer_)


def _find_class_weight_setting(estimators: Sequence[Any]) -> Any:
    settings = []
    for estimator in estimators:
        learner = split_pipeline(estimator)[1]
        # Calibration restores the unweighted probabilities.
        nested = [] if isinstance(learner, CalibratedClassifierCV) else _get_final_learners(learner)
        setting = get_parameters(learner).get("class_weight")
        settings.append(setting or _find_class_weight_setting(nested))
    return settings[0] if settings and all(each == settings[0] for each in settings) else None


def _get_final_learners(learner: Any) -> list[Any]:
    """Return the nested learners whose loss is that of the predictions."""
    parameters = get_parameters(learner)
    space = parameters.get("param_grid") or parameters.get("param_distributions")
    if space and "estimator" in parameters:
        return _expand_search(parameters["estimator"], space)
    if "final_estimator" not in parameters:
        return get_nested_learners(learner)
    return [] if parameters["final_estimator"] is None else [parameters["final_estimator"]]


def _expand_search(estimator: Any, space: Any) -> list[Any]:
    """Clone `estimator` for each setting of a search's `param_grid` or `param_distributions`.

    Each numeric parameter takes one value, so that a range of quantiles still defines one loss.
    """
    grids = [
        {name: reduced for name, values in grid.items() if (reduced := _reduce_values(values))}
        for grid in ([space] if isinstance(space, Mapping) else space)
    ]
    return [clone(estimator).set_params(**clone(each, safe=False)) for each in ParameterGrid(grids)]


def _reduce_values(values: Any) -> list[Any]:
    """Replace a distribution by one draw, and the numbers in a list by their median."""
    if hasattr(values, "rvs"):
        return [values.rvs(random_state=0)]
    if not np.iterable(values):
        return []
    numbers = [value for value in values if isinstance(value, Real)]
    others = [value for value in values if not isinstance(value, Real)]
    return [*others, median_low(numbers)] if numbers else others


class _StoredPredictor(BaseEstimator):
    """An estimator that ignores X and returns the stored responses at the rows `indices`."""

    def __init__(self, responses: Responses, indices: IndexVector, classes: Classes | None) -> None:
        self.responses, self.indices, self.classes = responses, indices, classes
        if classes is not None:
            self.classes_ = classes if len(classes) > 1 else classes[0]

    def predict(self, X: None) -> Any:
        return self._get_response("predict")

    @available_if(lambda self: "predict_proba" in self.responses)
    def predict_proba(self, X: None) -> Any:
        return self._get_response("predict_proba")

    @available_if(lambda self: "decision_function" in self.responses)
    def decision_function(self, X: None) -> Any:
        return self._get_response("decision_function")

    def _get_response(self, method: str) -> Any:
        response = self.responses[method]
        if isinstance(response, list):
            return [output[self.indices] for output in response]
        return np.asarray(response)[self.indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "regressor" if self.classes is None else "classifier"
        return tags
