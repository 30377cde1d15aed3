"""Fitting the wrapped estimator: its training data, its folds, and the routing of weights to it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter, isroutine, signature
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.ensemble import BaggingClassifier, BaggingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GroupKFold, KFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import check_consistent_length, check_random_state
from sklearn.utils.metadata_routing import (
    AutoRequestMixin,
    MetadataRequest,
    MetadataRouter,
    get_routing_for_object,
)
from sklearn.utils.validation import has_fit_parameter, validate_data

from discjax.estimators import inputs
from discjax.estimators.inputs import (
    FloatVector,
    IndexVector,
    MaskVector,
    Table,
    sample_rows,
    split_pipeline,
    take_rows,
)
from discjax.estimators.scoring import ClassLabels, RegressionLabels, Scorer

_MAX_VALIDATION_ROW_COUNT = 4000
_MIN_CLASS_ROW_COUNT = 5  # what a learner with its own cross-validation needs by default
# Bagging applies the weights by resampling, and a frozen estimator is not fitted.
_NON_FORWARDING_TYPES = (BaggingClassifier, BaggingRegressor, FrozenEstimator)


class BaseDomainEstimator(AutoRequestMixin, MetaEstimatorMixin, BaseEstimator):
    """The base class of the meta-estimators that adapt a wrapped estimator to a target domain."""

    def _validate_source(
        self, X: Any, y: Any, sample_weight: Any, **row_arguments: Any
    ) -> tuple[Table, FloatVector]:
        """Record the features of X, check that the arguments' rows pair up, and convert them."""
        X = inputs.to_table(X)
        validate_data(self, X, y, skip_check_array=True)
        check_consistent_length(X, y)
        inputs.check_row_order(X=X, y=y, sample_weight=sample_weight, **row_arguments)
        return X, inputs.validate_sample_weight(sample_weight, X.shape[0])

    def _check_estimator_type(self, estimator: Any, class_prefix: str) -> None:
        """Raise `TypeError` if a regressor wraps a classifier, or the reverse."""
        learner = split_pipeline(estimator)[1]
        actual = inputs.get_estimator_type(learner)
        if {actual, inputs.get_estimator_type(self)} == {"classifier", "regressor"}:
            replacement = class_prefix + str(actual).title()
            raise TypeError(f"{type(learner).__name__} is a {actual}: use {replacement}.")


class CheckedScoreMixin:
    """Applies the checks of ``fit`` to the arguments of scikit-learn's ``score``."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return a regressor's coefficient of determination, or a classifier's accuracy."""
        inputs.check_row_order(X=X, y=y, sample_weight=sample_weight)
        inputs.check_unmasked(y, "y")
        return super().score(X, y, inputs.fill_masked(sample_weight))  # type: ignore[misc]


class Fold(NamedTuple):
    """The indices of the training rows and of the held-out rows."""

    train: IndexVector
    test: IndexVector


@dataclass(frozen=True)
class TrainingData:
    """A learner and its training rows: those of the source, then the labeled target rows."""

    learner: Any
    X: Table  # after the transformers of a Pipeline, as is `X_target`
    y: np.ndarray
    labels: RegressionLabels | ClassLabels
    weights: FloatVector  # `sample_weight`; a labeled target row has its mean
    groups: IndexVector | None  # The labeled target rows form one additional group.
    X_target: Table
    labeled_indices: IndexVector  # the rows of `X_target` that are appended to X
    scorer: Scorer | None
    seed: int

    @property
    def source_row_count(self) -> int:
        """The number of training rows from the source."""
        return len(self.y) - len(self.labeled_indices)

    @property
    def source_weights(self) -> FloatVector:
        """The sample weights of the source rows."""
        return self.weights[: self.source_row_count]

    @cached_property
    def source_validation_indices(self) -> IndexVector:
        """The source rows that evaluate candidates: a bounded sample of those with weight."""
        indices = np.flatnonzero(self.source_weights)
        return sample_rows(indices, _MAX_VALIDATION_ROW_COUNT, self.seed)

    @cached_property
    def target_validation_indices(self) -> IndexVector:
        """The target rows that evaluate candidates: a bounded sample."""
        return sample_rows(np.arange(self.X_target.shape[0]), _MAX_VALIDATION_ROW_COUNT, self.seed)

    def fit_learner(self, weights: FloatVector, indices: IndexVector | None = None) -> Any:
        """Fit a clone of the learner to all the training rows, or to the rows `indices`."""
        if indices is None:
            return fit_clone(self.learner, self.X, self.y, weights, self.groups)
        X = take_rows(self.X, indices)
        groups = None if self.groups is None else self.groups[indices]
        return fit_clone(self.learner, X, self.y[indices], weights[indices], groups)

    def make_folds(self, cv: Any, groups: Any) -> list[Fold]:
        """Split the source rows by `cv`, and distribute the labeled target rows over the folds."""
        cv = 5 if cv is None else cv
        if isinstance(cv, Integral) and groups is None:
            cv = KFold(int(cv), shuffle=True, random_state=self.seed)
        elif isinstance(cv, Integral):
            cv = GroupKFold(min(int(cv), max(len(np.unique(groups)), 2)))
        source, labeled = np.split(np.arange(len(self.y)), [self.source_row_count])
        folds = _run_splitter(check_cv(cv), take_rows(self.X, source), self.y[source], groups)
        folds = [self._retain_rare_classes(fold) for fold in append_rows_to_folds(folds, labeled)]
        if not any(fold.test.size for fold in folds):
            raise ValueError("cv can hold out no row without removing a class from training.")
        return folds

    def _retain_rare_classes(self, fold: Fold) -> Fold:
        """Move to the training rows every class of which they have too few."""
        train, test = fold
        weighted_indices = train[self.weights[train] > 0]
        if not weighted_indices.size:
            raise ValueError("cv has a fold in which every training row has a sample_weight of 0.")
        class_counts = self.labels.vectors[weighted_indices].sum(axis=0)
        for count, indices in zip(class_counts, self.labels.class_indices, strict=False):
            if count < min(_MIN_CLASS_ROW_COUNT, class_counts.max() / 10):
                train, test = np.union1d(train, indices), np.setdiff1d(test, indices)
        return Fold(train, test)


class DomainData(NamedTuple):
    """Rows of positive weight, each with the index of its domain in `domain_names`."""

    X: Table
    domains: IndexVector
    weights: FloatVector
    domain_names: list[Any]
    groups: IndexVector | None = None

    def take_rows(self, indices: IndexVector) -> "DomainData":
        """Select rows by position."""
        X = take_rows(self.X, indices)
        domains, weights = self.domains[indices], self.weights[indices]
        groups = None if self.groups is None else self.groups[indices]
        return DomainData(X, domains, weights, self.domain_names, groups)

    def fit_estimator(self, estimator: Any, y: Any) -> Any:
        """Fit a clone of `estimator` to these rows, with their weights and groups."""
        return fit_clone(estimator, self.X, y, omit_unit_weights(self.weights), self.groups)

    def fit_by_domain(self, description: str, fit: Callable[[int, IndexVector], Any]) -> list[Any]:
        """Call ``fit(domain, row_indices)`` for each domain, and name the domain in any error."""
        models = []
        for domain, name in enumerate(self.domain_names):
            indices = np.flatnonzero(self.domains == domain)
            note = f"Raised while fitting {description} to {len(indices)} rows of domain {name!r}."
            with inputs.add_error_note(note):
                models.append(fit(domain, indices))
        return models


def replace_learner(estimator: Any, learner: Any) -> Any:
    """Substitute `learner` for the estimator's learner. A Pipeline is modified in place."""
    if not isinstance(estimator, Pipeline):
        return learner
    name, last_step = estimator.steps[-1]
    return estimator.set_params(**{name: replace_learner(last_step, learner)})


def fit_clone(
    estimator: Any,
    X: Table,
    y: Any,
    sample_weight: FloatVector | None = None,
    groups: IndexVector | None = None,
) -> Any:
    """Fit a clone, routing the weights to its learners and scorers and the groups to splitters."""
    model = clone(estimator)
    if sample_weight is None and groups is None:
        return _call_fit(model, X, y, {})
    weights = (
        None if sample_weight is None or declines_sample_weight(model) else sample_weight.copy()
    )
    if isinstance(_get_routing(model), MetadataRouter):
        # Without routing, most meta-estimators drop or reject the weights of a nested Pipeline.
        _request_sample_weight(model)
        with config_context(enable_metadata_routing=True, enable_metadata_auto_requests=True):
            requested = select_metadata(model, "fit", sample_weight=weights, groups=groups)
            if weights is None or "sample_weight" in requested:
                return _call_fit(model, X, y, requested)
    keywords = {} if weights is None else {_get_weight_keyword(model): weights}
    keywords |= select_metadata(model, "fit", groups=groups)
    with config_context(enable_metadata_routing=False):
        return _call_fit(model, X, y, keywords)


def omit_unit_weights(weights: FloatVector) -> FloatVector | None:
    """Return None if every weight is 1, so that an estimator need not accept weights."""
    return None if np.all(weights == 1) else weights


def require_sample_weight(estimator: Any) -> None:
    """Raise `TypeError` unless every learner that fitting `estimator` trains accepts weights."""
    for learner in _find_trained_learners(estimator):
        if has_fit_parameter(learner, "sample_weight"):
            continue
        routing = _get_routing(learner)
        if isinstance(routing, MetadataRouter):
            is_accepted = bool(routing.consumes("fit", ["sample_weight"]))
        else:
            is_accepted = _has_variable_keywords(learner)
        if not is_accepted:
            raise TypeError(
                f"{type(learner).__name__}.fit takes no sample_weight, so its rows cannot be"
                " weighted."
            )


def declines_sample_weight(estimator: Any) -> bool:
    """Whether routing is on, and every learner has ``set_fit_request(sample_weight=False)``."""
    return _is_routing_enabled() and all(
        _get_own_requests(learner, "fit").get("sample_weight") is False
        for learner in _find_trained_learners(estimator)
    )


def select_metadata(consumer: Any, method: str, **metadata: Any) -> dict[str, Any]:
    """Select the metadata that `consumer` requests for `method`, or none if routing is off."""
    routing = _get_routing(consumer) if _is_routing_enabled() else None
    names = [name for name, value in metadata.items() if value is not None]
    return {name: metadata[name] for name in routing.consumes(method, names)} if routing else {}


def compute_effective_size(weights: FloatVector) -> float:
    """Compute the effective sample size; see Kish, "Survey Sampling" (1965)."""
    return float(weights.sum() ** 2 / np.sum(weights**2))


def normalize_by_domain(weights: FloatVector, domains: IndexVector) -> FloatVector:
    """Scale the weights to sum to 1 in each domain."""
    return weights / np.bincount(domains, weights)[domains]


def append_rows_to_folds(folds: list[Fold], indices: IndexVector) -> list[Fold]:
    """Hold out each new row in one fold, round-robin. A single fold trains on all of them."""
    masks = [(indices % len(folds) == index) & (len(folds) > 1) for index in range(len(folds))]
    return [
        Fold(np.r_[train, indices[~is_held_out]], np.r_[test, indices[is_held_out]])
        for (train, test), is_held_out in zip(folds, masks, strict=True)
    ]


def concatenate_test_indices(folds: list[Fold]) -> IndexVector:
    """Return the indices of the held-out rows, in the order of the folds."""
    return np.concatenate([fold.test for fold in folds])


def make_domain_folds(
    cv: Any, data: DomainData, keep_mask: MaskVector, random_state: Any
) -> list[Fold]:
    """Make folds that each train on every domain, and together hold out rows of every domain."""
    if isinstance(cv, Integral):
        splits: Iterable = _assign_folds(int(cv), data.domains, data.groups, random_state)
    elif hasattr(cv, "split"):
        splits = _run_splitter(cv, data.X, data.domains, data.groups)
    else:  # The caller's indices still count the rows outside `keep_mask`.
        new_indices = np.cumsum(keep_mask) - 1
        splits = ([new_indices[rows][keep_mask[rows]] for rows in split] for split in cv)

    folds, is_tested = [], np.zeros(len(data.domain_names), bool)
    for train, test in splits:
        # A domain without training rows would have no model, so its test rows move to training.
        is_moved = ~np.isin(data.domains[test], data.domains[train])
        fold = Fold(np.concatenate([train, test[is_moved]]), test[~is_moved])
        if len(fold.test) and len(np.unique(data.domains[fold.train])) == len(is_tested):
            folds.append(fold)
            is_tested[data.domains[fold.test]] = True
    if not is_tested.all():
        raise ValueError(
            f"No fold holds out part of the domain {data.domain_names[np.argmin(is_tested)]!r}."
            " Each domain needs more than 1 sample, or more than 1 group if there are groups, and"
            " cv must split it."
        )
    return folds


def _run_splitter(splitter: Any, X: Table, y: Any, groups: Any) -> list[Fold]:
    """Return the splitter's folds. Under routing it receives `groups` only if it requests them."""
    if _is_routing_enabled() and hasattr(splitter, "get_metadata_routing"):
        groups = select_metadata(splitter, "split", groups=groups).get("groups")
    return [Fold(*split) for split in splitter.split(X, y, groups)]


def _assign_folds(
    fold_count: int, domains: IndexVector, groups: IndexVector | None, random_state: Any
) -> list[Fold]:
    """Assign each domain's groups round-robin. Unlike in StratifiedKFold, two groups suffice."""
    groups = np.arange(len(domains)) if groups is None else groups
    first_rows = np.unique(groups, return_index=True)[1]
    permutation = check_random_state(random_state).permutation(len(first_rows))
    order = np.lexsort([permutation, domains[first_rows]])
    fold_indices = (np.argsort(order) % fold_count)[groups]
    masks = (fold_indices == index for index in range(fold_count))
    return [Fold(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in masks]


def _call_fit(model: Any, X: Table, y: Any, keywords: dict[str, Any]) -> Any:
    model.fit(X, y, **keywords)  # Not every third-party fit returns the estimator.
    return model


def _is_routing_enabled() -> bool:
    return get_config()["enable_metadata_routing"]


def _get_routing(estimator: Any) -> Any:
    """Return the metadata requests, or None if an estimator, such as AdaBoost, has no routing."""
    try:
        with config_context(enable_metadata_routing=True):
            return get_routing_for_object(estimator)
    except NotImplementedError:
        return None


def _has_variable_keywords(learner: Any) -> bool:
    parameters = signature(learner.fit).parameters.values()
    return any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)


def _get_delegates(learner: Any) -> list[Any]:
    """Return the nested learners to which `learner` forwards its weights."""
    forwards = _has_variable_keywords(learner) and not isinstance(learner, _NON_FORWARDING_TYPES)
    return inputs.get_nested_learners(learner) if forwards else []


def _find_trained_learners(estimator: Any) -> list[Any]:
    learner = split_pipeline(estimator)[1]
    delegates = _get_delegates(learner)
    return [each for nested in delegates for each in _find_trained_learners(nested)] or [learner]


def _get_own_requests(estimator: Any, method: str) -> dict[str, Any]:
    routing = _get_routing(estimator)
    if isinstance(routing, MetadataRouter):
        routing = next((route.router for name, route in routing if name == "$self_request"), None)
    return {} if routing is None else getattr(routing, method).requests


def _request_sample_weight(estimator: Any, *, is_learner: bool = True) -> None:
    """Request the weights for each learner. A transformer keeps its request only under routing."""
    if isinstance(estimator, FrozenEstimator):
        return  # `clone` has not copied it.
    if isinstance(estimator, Pipeline):
        transformers, learner = split_pipeline(estimator)
        for transformer in transformers:
            _request_sample_weight(transformer, is_learner=False)
        _request_sample_weight(learner, is_learner=is_learner)
        return
    for nested in inputs.get_nested_estimators(estimator):
        _request_sample_weight(nested, is_learner=is_learner and hasattr(nested, "predict"))
    for method in ("fit", "score"):
        requests = _get_own_requests(estimator, method)
        if "sample_weight" in requests:
            current = requests["sample_weight"] if _is_routing_enabled() else None
            is_requested = current is not False if is_learner else current is True
            with config_context(enable_metadata_routing=True):
                getattr(estimator, f"set_{method}_request")(sample_weight=is_requested)
    scoring = getattr(estimator, "scoring", None)
    if isroutine(scoring) and "sample_weight" in signature(scoring).parameters:
        estimator.scoring = _WeightedScorer(scoring)


@dataclass(frozen=True)
class _WeightedScorer:
    """A scoring function with a request for ``sample_weight``, which a function cannot make."""

    function: Callable[..., Any]

    def __call__(self, estimator: Any, X: Table, y: Any, sample_weight: Any = None) -> Any:
        return self.function(estimator, X, y, sample_weight=sample_weight)

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=self)
        request.score.add_request(param="sample_weight", alias=True)
        return request


def _get_weight_keyword(estimator: Any) -> str:
    """Return the keyword of ``fit`` that passes the weights to the learner without routing."""
    if isinstance(estimator, Pipeline):
        name, last_step = estimator.steps[-1]
        return f"{name}__{_get_weight_keyword(last_step)}"
    if any(_get_weight_keyword(each) != "sample_weight" for each in _get_delegates(estimator)):
        raise TypeError(
            f"{type(estimator).__name__} needs metadata routing to pass sample_weight to a"
            " Pipeline, but it or a nested estimator does not support routing. Make the Pipeline"
            " the outermost estimator."
        )
    return "sample_weight"
