"""ReweightedRegressor and ReweightedClassifier: their parameters, and the preparation of a fit."""

from contextlib import suppress
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import Tags, check_random_state, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from discjax.core.frames import ColumnNames, select_columns
from discjax.estimators import features, fitting, inputs
from discjax.estimators.features import PooledFeatures
from discjax.estimators.fitting import BaseDomainEstimator, CheckedScoreMixin, TrainingData
from discjax.estimators.inputs import FloatVector, Table
from discjax.estimators.scoring import ClassLabels, RegressionLabels, Scorer
from discjax.estimators.weight_selection import WeightingOptions, select_weights
from discjax.kernels.functions import as_kernel

_AUTO_MIN_EFFECTIVE_FRACTIONS = (0.85, 0.6, 0.35, 0.15, 0.06)


class BaseReweighted(BaseDomainEstimator):
    """The implementation of `ReweightedRegressor` and `ReweightedClassifier`."""

    # With metadata routing on, these are passed without a call to set_fit_request.
    __metadata_request__fit: ClassVar = {"X_target": True, "y_target": True, "groups": True}

    def __init__(
        self,
        estimator: Any = None,
        *,
        kernel: Any = "auto",
        min_effective_fraction: Any = "auto",
        max_weight_ratio: float | None = None,
        scaling: str | None = "auto",
        match_means: bool = True,
        rank: int | None = 32,
        columns: Any = None,
        min_overlap: float = 0.2,
        target_share: float | str = "auto",
        scoring: Any = None,
        cv: Any = 5,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.kernel = kernel
        self.min_effective_fraction = min_effective_fraction
        self.max_weight_ratio = max_weight_ratio
        self.scaling = scaling
        self.match_means = match_means
        self.rank = rank
        self.columns = columns
        self.min_overlap = min_overlap
        self.target_share = target_share
        self.scoring = scoring
        self.cv = cv
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        X_target: Any = None,
        y_target: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Select the weights, and fit the estimator with them.

        Parameters
        ----------
        X : array, sparse matrix, data frame or any input of the Pipeline, with m rows
        y : array, shape (m,) or (m, outputs)
        X_target : like X, with n rows
            Required. Cross-validation slices an argument with m rows, but not ``(X_target,)``.
        y_target : array, shape (n,) or (n, outputs), optional
            NaN, None or masked where the label is unknown; for a classifier also -1, unless it is
            a class.
        sample_weight : array, shape (m,), optional
            The initial weights. Their total is preserved, and a weight of 0 stays 0.
        groups : array, shape (m,), optional
            Rows of one group stay in one fold. A splitter in the estimator receives them too.
        """
        options, model = self._validate_options(), self._clone_estimator()
        X, weights = self._validate_source(X, y, sample_weight, groups=groups)
        if X_target is None:
            raise ValueError(
                "X_target is missing: call fit(X, y, X_target=...) with rows of the target domain."
            )
        target = inputs.validate_target(X, X_target)
        y_target = inputs.align_target_labels(y_target, X_target, y)
        if options.rank is not None and "gaussian" in options.kernels:
            features.check_gaussian_features_fit(X.shape[0] + target.shape[0], options.rank)
        column_indices = None if self.columns is None else _find_column_indices(X, self.columns)

        data, names = self._make_training_data(model, X, y, target, y_target, weights, groups)
        pooled = _pool_features(data, names, model, (X, target), column_indices, options.rank)
        best, self.summary_ = select_weights(*pooled, options, groups)
        self.estimator_ = fitting.replace_learner(model, best.model)
        self.weights_ = best.weights * X.shape[0]
        self.target_share_ = best.candidate.target_share
        self._column_names = ColumnNames.from_table(X)
        # None disables the check of dtypes in `predict`, since transformers may read any dtype.
        has_transformers = bool(inputs.split_pipeline(model)[0])
        self._categorical_columns = (
            None if has_transformers else features.find_categorical_columns(model, X)
        )
        return self

    def predict(self, X: Any) -> Any:
        """Return the fitted model's predictions."""
        return self._call_fitted_model("predict", X)

    def _call_fitted_model(self, method: str, X: Any) -> Any:
        check_is_fitted(self, "estimator_")
        if not hasattr(self.estimator_, "feature_names_in_"):  # Otherwise it checks the names.
            X = select_columns("X", X, self._column_names)
        if self._categorical_columns is not None:
            inputs.check_numeric(inputs.drop_columns(X, self._categorical_columns), "X")
        return getattr(self.estimator_, method)(inputs.fill_masked(X))

    def _get_estimator(self) -> Any:
        """Return the parameter `estimator`, or its default."""
        if self.estimator is not None:
            return self.estimator
        return LogisticRegression() if isinstance(self, ClassifierMixin) else Ridge()

    def _clone_estimator(self) -> Any:
        """Clone the estimator, and check that it can be reweighted."""
        model = clone(self._get_estimator())
        fitting.require_sample_weight(model)
        if fitting.declines_sample_weight(model):
            raise ValueError(
                "estimator has set_fit_request(sample_weight=False), so it cannot be reweighted."
            )
        self._check_estimator_type(model, "Reweighted")
        if get_tags(inputs.split_pipeline(model)[1]).input_tags.pairwise:
            raise ValueError("estimator takes a precomputed kernel, which has no columns to match.")
        return model

    def _validate_options(self) -> WeightingOptions:
        fraction, max_ratio, rank = self.min_effective_fraction, self.max_weight_ratio, self.rank
        if rank is not None and not (isinstance(rank, Integral) and int(rank) >= 2):
            raise ValueError(f"rank must be None or an integer of at least 2, not {rank!r}.")
        if max_ratio is not None:
            max_ratio = _validate_number("max_weight_ratio", max_ratio, 1, np.inf)
        target_share = None
        if not _is_auto(self.target_share):
            target_share = _validate_number("target_share", self.target_share, 0, 1)
        return WeightingOptions(
            kernels=_validate_kernels(self.kernel),
            scalings=_validate_scalings(self.scaling),
            min_effective_fractions=_validate_fractions(fraction),
            searches_fraction=_is_auto(fraction) or np.ndim(fraction) == 1,
            max_weight_ratio=max_ratio,
            rank=None if rank is None else int(rank),
            match_means=bool(self.match_means),
            min_overlap=_validate_number("min_overlap", self.min_overlap, 0, 1),
            target_share=target_share,
            columns=self.columns,
            cv=self.cv,
        )

    def _make_training_data(
        self,
        model: Any,
        X: Table,
        y: Any,
        target: Table,
        y_target: Any,
        weights: FloatVector,
        groups: Any,
    ) -> tuple[TrainingData, list[str]]:
        """Append the labeled target rows and fit the transformers. Also return the column names."""
        scorer, is_classification = Scorer.from_scoring(self.scoring), is_classifier(self)
        if groups is not None:
            groups = inputs.encode_labels(groups, "groups", np.ones(X.shape[0], bool))[1]
        y = inputs.validate_labels(y, "y", is_classification=is_classification)
        indices, target_labels = inputs.validate_target_labels(
            y_target, y, target.shape[0], is_classification=is_classification
        )
        if indices.size:
            X = inputs.stack_rows(X, inputs.take_rows(target, indices))
            y = np.concatenate([y, target_labels])
            weights = np.r_[weights, np.full(len(indices), weights[weights > 0].mean())]
            if groups is not None:
                groups = np.r_[groups, np.full(len(indices), groups.max() + 1)]
        transformers, learner = inputs.split_pipeline(model)
        metadata = {"sample_weight": fitting.omit_unit_weights(weights), "groups": groups}
        X, target, names = _fit_transformers(transformers, X, y, target, metadata)
        labels = (
            ClassLabels(y, learner, weights) if is_classification else RegressionLabels(y, learner)
        )
        scorer = scorer and scorer._replace(classes=labels.classes)
        seed = check_random_state(self.random_state).randint(2**30)
        data = TrainingData(learner, X, y, labels, weights, groups, target, indices, scorer, seed)
        return data, names

    def __sklearn_tags__(self) -> Tags:
        tags, estimator = super().__sklearn_tags__(), self._get_estimator()
        learner_tags = get_tags(inputs.split_pipeline(estimator)[1])
        tags.input_tags.sparse = get_tags(estimator).input_tags.sparse
        tags.input_tags.allow_nan = learner_tags.input_tags.allow_nan
        tags.target_tags.multi_output = learner_tags.target_tags.multi_output
        if tags.classifier_tags and learner_tags.classifier_tags:
            tags.classifier_tags = learner_tags.classifier_tags
        return tags


class ReweightedRegressor(CheckedScoreMixin, RegressorMixin, BaseReweighted):
    """A regressor fitted to source rows that are weighted to match a target domain.

    By default it evaluates uniform weights and up to 20 weightings of minimum discrepancy,
    estimates each model's target error without target labels, and keeps the best. See
    docs/estimators.md.

    Parameters
    ----------
    estimator : estimator or Pipeline, optional
        Each learner in it must accept ``sample_weight``. By default ``Ridge()``.
    kernel : "auto", "linear", "gaussian", one of `discjax.kernels` or a JAX function of two points
        "auto" evaluates "linear" and "gaussian", whose bandwidth is estimated from the data.
    min_effective_fraction : "auto", list, number in (0, 1] or None
        The minimum effective sample size, as a fraction of the source's. "auto" and a list are
        searched, together with uniform weights. A number, or None for no minimum, always reweights.
    max_weight_ratio : number of at least 1, optional
        The maximum factor by which a row's weight is multiplied.
    scaling : "auto", "standard", "relevance" or None
        The scaling of the columns, for the weighting only: standardized; standardized and scaled
        by their importance for the label; or unchanged. "auto" evaluates the first two.
    match_means : bool
        Whether the linear kernel matches means as well as second moments.
    rank : int or None
        The maximum number of features to match. None is exact, at a cubic cost under a kernel.
    columns : list of names or indices, optional
        The columns of X to match, which may hold categories and missing values. By default, the
        learner's input features.
    min_overlap : number in [0, 1]
        A search keeps uniform weights if the source covers a smaller fraction of the target.
    target_share : "auto" or number in [0, 1]
        The fraction of the total weight for the rows that are labeled in `y_target`.
    scoring : str or scorer, optional
        Ranks the candidates. By default the learner's own loss, with its class weights.
    cv : int, splitter or list of splits
        The folds of the source on which the models behind the pseudo-labels are cross-fitted.
    random_state : int, RandomState or None
        Seeds the folds and the pseudo-labels. The estimator's own seed is unchanged.

    Attributes
    ----------
    estimator_ : estimator
        The fitted clone of `estimator`.
    weights_ : array, shape (m,)
        The source's weights, including `sample_weight`, with mean 1.
    target_share_ : float
        The labeled target rows' fraction of the total weight; 0 if there are none.
    summary_ : Summary
        The diagnostics, the candidates and the reason for the selection. Print it for a report.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """


def _delegate_if_available(method: str) -> Any:
    """Make a decorator that hides a method unless the wrapped estimator has `method`."""
    return available_if(
        lambda self: hasattr(getattr(self, "estimator_", self._get_estimator()), method)
    )


class ReweightedClassifier(CheckedScoreMixin, ClassifierMixin, BaseReweighted):
    """A classifier fitted to source rows that are weighted to match a target domain.

    The parameters and attributes are those of `ReweightedRegressor`, except that the default
    `estimator` is ``LogisticRegression()``.
    """

    @property
    def classes_(self) -> Any:
        """The fitted model's classes."""
        check_is_fitted(self, "estimator_")
        return self.estimator_.classes_

    @_delegate_if_available("predict_proba")
    def predict_proba(self, X: Any) -> Any:
        """Return the fitted model's class probabilities."""
        return self._call_fitted_model("predict_proba", X)

    @_delegate_if_available("predict_log_proba")
    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithms of the fitted model's class probabilities."""
        return self._call_fitted_model("predict_log_proba", X)

    @_delegate_if_available("decision_function")
    def decision_function(self, X: Any) -> Any:
        """Evaluate the fitted model's decision function."""
        return self._call_fitted_model("decision_function", X)


def _fit_transformers(
    transformers: list[Any], X: Table, y: Any, target: Table, metadata: dict[str, Any]
) -> tuple[Table, Table, list[str]]:
    """Fit a Pipeline's transformers once, since the candidates' weights reach only its learner."""
    names = inputs.get_feature_names(X)
    for step in transformers:
        if hasattr(step, "fit_transform"):
            keywords = fitting.select_metadata(step, "fit_transform", **metadata)
            X = step.fit_transform(X, y, **keywords)
        else:
            X = step.fit(X, y, **fitting.select_metadata(step, "fit", **metadata)).transform(X)
        X, target = inputs.to_table(X), inputs.to_table(step.transform(target))
        input_names, names = names, inputs.get_feature_names(X)
        with suppress(AttributeError, ValueError):  # A transformer need not name its outputs.
            names = [str(name) for name in step.get_feature_names_out(input_names or None)]
    return X, target, names


def _pool_features(
    data: TrainingData,
    names: list[str],
    model: Any,
    input_tables: tuple[Table, Table],
    column_indices: list[int] | None,
    rank: int | None,
) -> tuple[PooledFeatures, PooledFeatures]:
    """Return the features to match, and the learner's features.

    `names` are those of the learner's columns. `column_indices` select the columns to match from
    `input_tables`, which are X and X_target before the transformers of `model`.
    """
    is_full_rank, source, categorical = rank is None, data.X, None
    if data.labeled_indices.size:
        source = inputs.take_rows(source, np.arange(data.source_row_count))
    if inputs.is_dense_table(source) and features.accepts_missing_values(data.learner):
        categorical = features.find_categorical_columns(data.learner, data.X)
    numeric, categories = features.pool_columns(
        data, source, data.X_target, names, categorical, is_full_rank=is_full_rank
    )
    # The pseudo-labels depend on the individual levels, so the learner's are grouped less.
    max_column_count = np.inf if is_full_rank else features.MAX_COLUMN_COUNT
    learner_features = features.append_indicators(numeric, categories, max_column_count)

    if column_indices is not None:  # These are untransformed, so they may hold strings or NaN.
        X, categorical = input_tables[0], None
        source, target = (inputs.take_columns(table, column_indices) for table in input_tables)
        if inputs.is_dense_table(X):
            declared = features.find_categorical_columns(model, X) & set(column_indices)
            categorical = features.find_text_columns(source) | set(
                map(column_indices.index, declared)
            )
        input_names = inputs.get_feature_names(X)
        names = [input_names[index] for index in column_indices]
        numeric, categories = features.pool_columns(
            data, source, target, names, categorical, is_full_rank=is_full_rank
        )
    if rank is not None:
        max_column_count = rank - 1  # One feature is the constant that matches the means.
        numeric, one_hot_categories = features.extract_one_hot_blocks(numeric, rank - 1)
        categories = categories + one_hot_categories
    return features.append_indicators(numeric, categories, max_column_count), learner_features


def _find_column_indices(X: Table, columns: Any) -> list[int]:
    """Convert the parameter `columns` to distinct column indices."""
    names = inputs.get_feature_names(X)
    requested = np.atleast_1d(np.asarray(columns, dtype=object)).tolist()
    indices: dict[Any, int] = {name: index for index, name in enumerate(names)}
    indices |= {index: index % len(names) for index in range(-len(names), len(names))}
    unknown = [key for key in requested if key not in indices or isinstance(key, bool | np.bool_)]
    if unknown or not requested:
        raise ValueError(f"columns must list names or indices of X, which lacks {unknown}.")
    return list(dict.fromkeys(indices[key] for key in requested))


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _validate_number(name: str, value: Any, minimum: float, maximum: float) -> float:
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise ValueError(f"{name} must be a number from {minimum} to {maximum}, not {value!r}.")
    return float(value)


def _validate_kernels(kernel: Any) -> tuple[Any, ...]:
    if not isinstance(kernel, str):
        return (as_kernel(kernel),)
    if kernel not in ("auto", "linear", "gaussian"):
        raise ValueError(
            f"kernel must be 'auto', 'linear', 'gaussian' or one of dj.kernels, not {kernel!r}."
        )
    return ("linear", "gaussian") if kernel == "auto" else (kernel,)


def _validate_scalings(scaling: Any) -> tuple[str | None, ...]:
    if scaling not in ("auto", "standard", "relevance", None):
        raise ValueError(
            f"scaling must be 'auto', 'standard', 'relevance' or None, not {scaling!r}."
        )
    return ("standard", "relevance") if scaling == "auto" else (scaling,)


def _validate_fractions(fraction: Any) -> tuple[float | None, ...]:
    """Convert the parameter `min_effective_fraction` to its values, in descending order."""
    if fraction is None:
        return (None,)
    if _is_auto(fraction):
        return _AUTO_MIN_EFFECTIVE_FRACTIONS
    values = list(fraction) if np.ndim(fraction) == 1 else [fraction]
    if not values or not all(isinstance(value, Real) and 0 < float(value) <= 1 for value in values):
        raise ValueError(
            "min_effective_fraction must be 'auto', None, a number in (0, 1] or a list of such"
            f" numbers, not {fraction!r}."
        )
    return tuple(sorted(map(float, values), reverse=True))
