"""MultiSourceRegressor and MultiSourceClassifier: one model per domain, and a combining rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Float
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, column_or_1d, get_tags
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

from discjax.core.frames import ColumnNames, select_columns
from discjax.estimators import fitting, inputs, scoring
from discjax.estimators.domain_classifier import DensityPreprocessor
from discjax.estimators.fitting import BaseDomainEstimator, CheckedScoreMixin, DomainData, Fold
from discjax.estimators.inputs import FloatArray, FloatMatrix, FloatVector, IndexVector, Table
from discjax.estimators.mixture_selection import (
    Criterion,
    MixtureOptions,
    ModelResiduals,
    compute_shares,
    fit_combining_rule,
)
from discjax.estimators.summary import summarize_rule

_MIXTURES = ("auto", "renyi", "robust", "uniform")


class BaseMultiSource(BaseDomainEstimator, ABC):
    """The implementation of both multi-source estimators, except for the encoding of labels."""

    # With metadata routing on, these are passed without a call to set_fit_request.
    __metadata_request__fit: ClassVar = {"domains": True, "X_target": True, "groups": True}
    mixture_weights_: FloatVector

    def __init__(
        self,
        estimator: Any,
        *,
        density: Any = None,
        mixture: Any = "auto",
        alpha: float = 1.0,
        temperature: float | str = "auto",
        calibrate: bool = True,
        scoring: Any = None,
        cv: Any = 5,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.density = density
        self.mixture = mixture
        self.alpha = alpha
        self.temperature = temperature
        self.calibrate = calibrate
        self.scoring = scoring
        self.cv = cv
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        domains: Any = None,
        X_target: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
    ) -> Self:
        """Fit the models and the densities, and select the combining rule.

        Parameters
        ----------
        X : array, sparse matrix, data frame or texts, with n rows
            The rows of all the sources.
        y : array, shape (n,) or (n, outputs)
        domains : array, shape (n,)
            Required. Each row's source, as a number or a string.
        X_target : like X, optional
            Unlabeled rows of the target. Pass ``(X_target,)`` to keep scikit-learn's
            cross-validation from slicing it.
        sample_weight : array, shape (n,), optional
            Applies to the models and to the densities. A weight of 0 removes its row.
        groups : array, shape (n,), optional
            Rows of one group stay in one fold. A splitter in an estimator receives them too.
        """
        self.__dict__.pop("rule_", None)  # A failed fit must not pair new models with an old rule.
        options = self._validate_options(has_target=X_target is not None)
        scorer = scoring.Scorer.from_scoring(self.scoring)
        X, weights = self._validate_source(X, y, sample_weight, domains=domains, groups=groups)
        self._column_names = ColumnNames.from_table(X)
        y = self._validate_labels(y)
        if domains is None:
            raise ValueError("domains is missing: call fit(X, y, domains=...), one label per row.")
        target = None if X_target is None else inputs.validate_target(X, X_target)

        keep_mask = weights > 0
        self.domains_, codes = inputs.encode_labels(domains, "domains", keep_mask)
        groups = None if groups is None else inputs.encode_labels(groups, "groups", keep_mask)[1]
        estimators = self._get_domain_estimators()
        labels = self._encode_labels(y, estimators)[keep_mask]  # Rows of weight 0 add classes too.
        if not keep_mask.all():
            X, y = inputs.take_rows(X, np.flatnonzero(keep_mask)), y[keep_mask]
        data = DomainData(X, codes, weights[keep_mask], self.domains_.tolist(), groups)
        if fitting.omit_unit_weights(data.weights) is not None:
            for estimator in estimators if self.density is None else [*estimators, self.density]:
                fitting.require_sample_weight(estimator)

        self.view_ = DensityPreprocessor(is_enabled=False)
        if self.density is None:
            self.view_ = DensityPreprocessor.from_estimator(self.estimator, data, y)
        density_data = data._replace(X=self.view_.transform(X, "X"))
        target = None if target is None else self.view_.transform(target, "X_target")
        self.estimators_ = self._fit_models(estimators, data, y)
        if len(estimators) == 1:
            self.rule_, self.mixture_weights_, self.temperature_ = None, np.ones(1), 1.0
            return self

        if not isinstance(self.mixture, str):
            options = options._replace(mixture=_validate_mixture(self.mixture, data.domain_names))
        folds = fitting.make_domain_folds(self.cv, data, keep_mask, self.random_state)
        residuals = np.concatenate(
            [self._compute_residuals(estimators, data, y, labels, fold) for fold in folds]
        )
        criterion = self._make_criterion(estimators, y, labels, data.weights, scorer)
        self.rule_ = fit_combining_rule(options, density_data, target, folds, residuals, criterion)
        self.mixture_weights_ = self.rule_.chosen.mixture
        self.temperature_ = self.rule_.chosen.temperature
        return self

    def predict_shares(self, X: Any) -> Float[np.ndarray, "row domain"]:
        """Return each domain's weight in each prediction, in the order of `domains_`."""
        return self._compute_shares(self._validate_rows(X))

    @property
    def summary_(self) -> str:
        """A report of the domains, the candidates' estimated gains and the selected candidate."""
        check_is_fitted(self)
        return summarize_rule(self.rule_, self.domains_.tolist(), self.view_.names)

    @abstractmethod
    def _encode_labels(self, y: np.ndarray, estimators: list[Any]) -> FloatMatrix:
        """Record what `predict` needs to decode labels, and return them as numeric columns."""

    @abstractmethod
    def _predict_outputs(self, model: Any, X: Table) -> FloatMatrix:
        """Return one model's predictions of the encoded labels."""

    @abstractmethod
    def _make_criterion(
        self,
        estimators: list[Any],
        y: np.ndarray,
        labels: FloatMatrix,
        weights: FloatVector,
        scorer: scoring.Scorer | None,
    ) -> Criterion:
        """Make the criterion that scores predictions of the encoded `labels`."""

    def _validate_options(self, *, has_target: bool) -> MixtureOptions:
        """Check the parameters, as far as that is possible without the domains."""
        density, mixture, temperature, cv = self.density, self.mixture, self.temperature, self.cv
        if isinstance(density, FrozenEstimator):
            raise TypeError("density cannot be frozen: it is refitted to the domains in each fold.")
        is_discriminative = inputs.get_estimator_type(density) == "classifier"
        method = "predict_proba" if is_discriminative else "score_samples"
        if density is not None and not hasattr(density, method):
            raise TypeError(
                "density must be a classifier with predict_proba or an estimator with"
                f" score_samples, not {density!r}."
            )
        if isinstance(mixture, str):
            if mixture not in _MIXTURES:
                raise ValueError(f"mixture must be one of {_MIXTURES} or weights, not {mixture!r}.")
            if mixture == "renyi" and not has_target:
                raise ValueError("mixture='renyi' needs X_target: unlabeled rows of the target.")
        if not _is_positive(self.alpha):
            raise ValueError(f"alpha must be a positive number, not {self.alpha!r}.")
        if not _is_positive(temperature) and temperature != "auto":
            raise ValueError(f"temperature must be 'auto' or positive, not {temperature!r}.")
        if not isinstance(self.calibrate, bool | np.bool_):
            raise TypeError(f"calibrate must be True or False, not {self.calibrate!r}.")
        has_splits = hasattr(cv, "split") or isinstance(cv, Iterable)
        if isinstance(cv, str) or not (has_splits or (isinstance(cv, Integral) and int(cv) >= 2)):
            raise ValueError(f"cv must be at least 2 folds, a splitter or splits, not {cv!r}.")
        fixed_temperature = None if temperature == "auto" else float(temperature)
        return MixtureOptions(density, mixture, self.alpha, fixed_temperature, bool(self.calibrate))

    def _validate_labels(self, y: Any) -> np.ndarray:
        is_classification = is_classifier(self)
        is_multi_output = get_tags(self).target_tags.multi_output
        y = inputs.validate_labels(y, "y", is_classification=is_classification)
        if is_classification:
            check_classification_targets(y)
        else:
            y = y.astype(np.float64)
        # A multi-output regressor predicts a column if y is one.
        if y.shape[1:] == (1,) and (is_classification or not is_multi_output):
            return column_or_1d(y, warn=not is_multi_output)
        return y

    def _validate_rows(self, X: Any) -> Table:
        check_is_fitted(self)
        X = inputs.to_table(X)
        if len(X.shape) == 1 and hasattr(self, "n_features_in_"):
            raise ValueError("X has one dimension. Reshape your data to one row for each sample.")
        validate_data(self, X, reset=False, skip_check_array=True)
        return select_columns("X", X, self._column_names)  # scikit-learn checks only string labels.

    def _get_domain_estimators(self) -> list[Any]:
        """Return the estimator of each domain, in the order of `domains_`."""
        estimators = [self.estimator] * len(self.domains_)
        if isinstance(self.estimator, Mapping):
            estimators = _select_by_domain("estimator", self.estimator, self.domains_.tolist())
        for estimator in estimators:
            if not hasattr(estimator, "fit") or not hasattr(estimator, "predict"):
                raise TypeError(
                    "estimator must have fit and predict, or be a dict from each domain to such an"
                    f" estimator, not {estimator!r}."
                )
            self._check_estimator_type(estimator, "MultiSource")
        return estimators

    def _fit_model(self, estimator: Any, data: DomainData, y: np.ndarray) -> Any:
        return data.fit_estimator(estimator, y)

    def _fit_models(self, estimators: list[Any], data: DomainData, y: np.ndarray) -> list[Any]:
        def fit_domain(domain: int, indices: IndexVector) -> Any:
            return self._fit_model(estimators[domain], data.take_rows(indices), y[indices])

        return data.fit_by_domain("the model", fit_domain)

    def _compute_residuals(
        self,
        estimators: list[Any],
        data: DomainData,
        y: np.ndarray,
        labels: FloatMatrix,
        fold: Fold,
    ) -> ModelResiduals:
        """Fit the models to the fold's training rows, and return their test residuals."""
        models = self._fit_models(estimators, data.take_rows(fold.train), y[fold.train])
        X = inputs.take_rows(data.X, fold.test)
        with inputs.add_error_note(
            "Each domain's model must predict the other domains' rows too. If their categories"
            " differ, set the encoder's handle_unknown."
        ):
            outputs = [self._predict_outputs(model, X) for model in models]
        for name, output in zip(data.domain_names, outputs, strict=True):
            if output.shape != labels[fold.test].shape or not np.isfinite(output).all():
                raise ValueError(
                    f"The model of the domain {name!r} predicts NaN or infinity, or a different"
                    " number of outputs than y has."
                )
        return np.stack(outputs, axis=1) - labels[fold.test, None]

    def _compute_shares(self, X: Table) -> FloatMatrix:
        density_input = self.view_.transform(X, "X")
        if self.rule_ is None:
            return np.ones((X.shape[0], 1))
        log_densities = self.rule_.densities.log_sources(density_input)
        return compute_shares(log_densities, self.mixture_weights_, self.temperature_)

    def _combine_outputs(self, X: Any) -> FloatMatrix:
        X = self._validate_rows(X)
        pairs = zip(self._compute_shares(X).T, self.estimators_, strict=True)
        terms = (share[:, None] * self._predict_outputs(model, X) for share, model in pairs)
        return np.asarray(sum(terms))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "rule_")

    def __sklearn_tags__(self) -> Tags:
        tags, is_mapping = super().__sklearn_tags__(), isinstance(self.estimator, Mapping)
        estimators = self.estimator.values() if is_mapping else [self.estimator]
        nested = [get_tags(each) for each in estimators if hasattr(each, "__sklearn_tags__")]
        tags.input_tags.sparse = all(each.input_tags.sparse for each in nested)
        tags.input_tags.allow_nan = all(each.input_tags.allow_nan for each in nested)
        tags.target_tags.multi_output = all(each.target_tags.multi_output for each in nested)
        return tags


class MultiSourceRegressor(CheckedScoreMixin, RegressorMixin, BaseMultiSource):
    """Fit one regressor per domain, and weight each prediction by that domain's density at the row.

    At a point x, the weight of model i is proportional to ``z_i Q_i(x)^(1 / temperature)``, where
    Q_i is the density of domain i and z holds the mixture weights. See docs/estimators.md.

    Parameters
    ----------
    estimator : estimator, Pipeline, or dict from domain to estimator
        It is cloned for each domain. Wrap a model that is already fitted in
        `sklearn.frozen.FrozenEstimator`.
    density : estimator, optional
        A classifier with `predict_proba`, which is fitted to predict the domain, or an estimator
        with `score_samples`, which is fitted to each domain. The default is a logistic classifier,
        on X or on the output of a Pipeline's transformers.
    mixture : "auto", "renyi", "robust", "uniform", or weights as an array, dict or Series
        "renyi" is the mixture nearest to `X_target`; "robust" minimizes the maximum error over the
        domains. "auto" fits the first if there is a target and the second if not, then moves it
        halfway or fully to uniform if that lowers the error on held-out rows. If a domain has
        under 30 rows, it evaluates the robust mixture even with a target.
    alpha : float
        The order of the Rényi divergence, in (0, inf]. 1 is maximum likelihood.
    temperature : "auto" or float
        Higher values weight the models more equally. "auto" selects one by the held-out error.
    calibrate : bool
        Whether to rescale the log-densities to maximize the likelihood of held-out rows' domains.
    scoring : str or scorer, optional
        Ranks the candidates on held-out rows. By default the learner's own loss.
    cv : int, splitter or iterable of splits
        The folds. A splitter receives the domains as its y.
    random_state : int, RandomState or None
        Shuffles the rows if `cv` is an integer.

    Attributes
    ----------
    domains_ : array, shape (k,)
        The domains' labels, sorted.
    estimators_ : list of k estimators
    mixture_weights_ : array, shape (k,)
    temperature_ : float
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def predict(self, X: Any) -> FloatArray:
        """Return the combined prediction, with shape (n,) or (n, outputs) as y had."""
        outputs = self._combine_outputs(X)
        return outputs.reshape(len(outputs), *self._output_shape)

    def _encode_labels(self, y: np.ndarray, estimators: list[Any]) -> FloatMatrix:
        self._output_shape = y.shape[1:]
        return inputs.to_columns(y)

    def _predict_outputs(self, model: Any, X: Table) -> FloatMatrix:
        return inputs.to_columns(model.predict(X)).astype(np.float64)

    def _make_criterion(
        self,
        estimators: list[Any],
        y: np.ndarray,
        labels: FloatMatrix,
        weights: FloatVector,
        scorer: scoring.Scorer | None,
    ) -> Criterion:
        loss = scoring.find_loss(estimators, y)
        return Criterion(loss, loss.name, np.ones(len(y)), labels, scorer)


class MultiSourceClassifier(CheckedScoreMixin, ClassifierMixin, BaseMultiSource):
    """Fit one classifier per domain, and weight their probabilities by the domains' densities.

    The parameters and attributes are those of `MultiSourceRegressor`. The default held-out error is
    the Brier score with the classifiers' class weights. A model without `predict_proba` assigns
    probability 1 to its prediction. A domain may lack any of the classes.

    Attributes
    ----------
    classes_ : array, or a list of them for several outputs
        Every class of any domain, or of any prefitted model.
    """

    def predict_proba(self, X: Any) -> FloatMatrix | list[FloatMatrix]:
        """Return class probabilities with shape (n, classes), in a list for several outputs."""
        responses = scoring.convert_to_responses(self._combine_outputs(X), self._classes)
        return responses["predict_proba"]

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class, with shape (n,) or (n, outputs)."""
        return scoring.convert_to_responses(self._combine_outputs(X), self._classes)["predict"]

    def _encode_labels(self, y: np.ndarray, estimators: list[Any]) -> FloatMatrix:
        self._classes = scoring.find_classes(y)
        for estimator in estimators:
            if isinstance(estimator, FrozenEstimator) and y.ndim == 1:
                self._classes = [unique_labels(self._classes[0], estimator.classes_)]
        self.classes_ = self._classes if y.ndim > 1 else self._classes[0]
        return scoring.encode_one_hot(y, self._classes)

    def _predict_outputs(self, model: Any, X: Table) -> FloatMatrix:
        if not hasattr(model, "predict_proba"):
            return scoring.encode_one_hot(model.predict(X), self._classes)
        blocks, model_classes = model.predict_proba(X), model.classes_
        if len(self._classes) == 1:
            blocks, model_classes = [blocks], [model_classes]
        elif not isinstance(blocks, list):  # one column for each binary output
            model_classes = [np.arange(2)] * blocks.shape[1]
            blocks = [np.column_stack([1 - positive, positive]) for positive in blocks.T]
        outputs = zip(blocks, model_classes, self._classes, strict=True)
        return np.hstack([_align_probabilities(*output) for output in outputs])

    def _make_criterion(
        self,
        estimators: list[Any],
        y: np.ndarray,
        labels: FloatMatrix,
        weights: FloatVector,
        scorer: scoring.Scorer | None,
    ) -> Criterion:
        class_weights = scoring.find_class_weights(estimators, self._classes, weights @ labels)
        row_weights = scoring.compute_row_class_weights(labels, class_weights)
        row_weights /= np.average(row_weights, weights=weights)
        name = "Brier score" if class_weights is None else "class-weighted Brier score"
        scorer = scorer and scorer._replace(classes=self._classes)
        return Criterion(scoring.Loss(), name, row_weights, labels, scorer)

    def _fit_model(self, estimator: Any, data: DomainData, y: np.ndarray) -> Any:
        if np.all(y == y[0]) and not isinstance(estimator, FrozenEstimator):
            estimator = DummyClassifier()  # Most classifiers raise ValueError on a single class.
        return super()._fit_model(estimator, data, y)


def _align_probabilities(
    probabilities: FloatMatrix, model_classes: np.ndarray, classes: np.ndarray
) -> FloatMatrix:
    """Convert the probabilities of `model_classes` to probabilities of `classes`."""
    is_shared = np.isin(model_classes, classes)
    aligned = np.zeros((len(probabilities), len(classes)))
    aligned[:, np.searchsorted(classes, model_classes[is_shared])] = probabilities[:, is_shared]
    return aligned / aligned.sum(axis=1, keepdims=True)


def _validate_mixture(mixture: Any, domain_names: list[Any]) -> FloatVector:
    """Convert the caller's mixture weights to a vector that sums to 1."""
    if hasattr(mixture, "keys"):  # A pandas Series is not a Mapping, but is aligned by name too.
        mixture = _select_by_domain("mixture", mixture, domain_names)
    weights = np.array(mixture, dtype=np.float64)
    has_domain_shape = weights.shape == (len(domain_names),)
    if not has_domain_shape or np.any(weights < 0) or not 0 < weights.sum() < np.inf:
        raise ValueError(
            f"mixture must give each of the domains {domain_names} a finite weight, none negative"
            f" and not all zero, not {mixture!r}."
        )
    return weights / weights.sum()


def _select_by_domain(parameter_name: str, values: Any, domain_names: list[Any]) -> list[Any]:
    """Look up each domain. Other keys are allowed, since an outer fold may lack a domain."""
    missing = [name for name in domain_names if name not in values]
    if missing:
        raise ValueError(f"{parameter_name} has no entry for the domains {missing}.")
    return [values[name] for name in domain_names]


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and float(value) > 0
