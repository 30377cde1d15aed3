"""The covariate shifts and learners of the `quality` command. Requires scikit-learn.

The estimators' defaults are tuned on the "tuning" suite, and never on the "held-out" suite.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler, scale
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from benchmarks.problems import datasets
from benchmarks.problems.datasets import Array

type DomainPair = tuple[LabeledRows, LabeledRows]  # the source and the target
type TableLoader = Callable[[Path], LabeledRows]
type Shift = Callable[[Path, np.random.Generator], DomainPair]

_ROW_COUNT = 500  # of the source, and of the unlabeled target
_MAX_TEST_ROW_COUNT = 2000


class LabeledRows(NamedTuple):
    """Features and labels. Integer labels are classes."""

    x: Array
    y: np.ndarray

    def select_rows(self, indices: np.ndarray) -> "LabeledRows":
        """Return the rows that an index array or a Boolean mask selects."""
        return LabeledRows(self.x[indices], self.y[indices])

    def partition_rows(self, is_target: np.ndarray) -> DomainPair:
        """Return the rows where the mask `is_target` is false, and the rows where it is true."""
        return self.select_rows(~is_target), self.select_rows(is_target)


class Split(NamedTuple):
    """The rows of one seed of a shift. `test` holds target rows that `target` does not."""

    source: LabeledRows
    target: LabeledRows
    test: LabeledRows


class LearningTask(NamedTuple):
    """A learner, and a split whose labels are in the format that the learner requires."""

    learner: Any
    split: Split

    def compute_test_error(self, model: Any) -> float:
        """Return the mean squared error, or the Brier score, of a fitted model on the test rows."""
        test = self.split.test
        if not is_classifier(model):
            errors = (model.predict(test.x) - test.y).reshape(len(test.y), -1)
            return float(np.mean(np.sum(errors**2, axis=1)))
        probabilities, indicators = model.predict_proba(test.x), test.y[:, None] == model.classes_
        is_unseen_class = ~indicators.any(axis=1)  # The model gives such a class probability 0.
        return float(np.mean(np.sum((probabilities - indicators) ** 2, axis=1) + is_unseen_class))

    def fit_and_score(self, rows: LabeledRows, weights: Array | None = None) -> float:
        """Fit the learner to `rows` with `weights` scaled to mean 1, and return its test error."""
        sample_weight = None if weights is None else weights / weights.mean()
        # Some classifiers cannot fit one class, so compute the constant model's Brier score.
        if is_classifier(self.learner) and len(np.unique(rows.y)) == 1:
            return 2 * float(np.mean(self.split.test.y != rows.y[0]))
        return self.compute_test_error(
            clone(self.learner).fit(rows.x, rows.y, sample_weight=sample_weight)
        )


def make_learning_tasks(split: Split) -> Iterator[tuple[str, LearningTask]]:
    """Yield each learner's name and task. Kernel ridge regresses on class indicators."""
    is_classification = split.source.y.dtype.kind == "i"
    classes = np.unique(np.concatenate([rows.y for rows in split]))
    values = [rows.y[:, None] == classes if is_classification else rows.y for rows in split]
    # Kernel ridge has no intercept.
    mean = values[0].mean(axis=0)
    centered = Split(
        *(LabeledRows(rows.x, y - mean) for rows, y in zip(split, values, strict=True))
    )
    tree_class = DecisionTreeClassifier if is_classification else DecisionTreeRegressor
    yield "linear", LearningTask(LogisticRegression() if is_classification else Ridge(), split)
    yield "kernel ridge", LearningTask(KernelRidge(kernel="rbf"), centered)
    yield "tree", LearningTask(tree_class(max_depth=4, random_state=0), split)


def draw_split(shift: Shift, data_directory: Path, seed: int) -> Split:
    """Sample the rows, and standardize the features over the pooled source and target."""
    rng = np.random.default_rng(seed)
    source, target = (
        rows.select_rows(rng.permutation(len(rows.y))) for rows in shift(data_directory, rng)
    )
    parts = (
        source.select_rows(np.arange(_ROW_COUNT)),
        target.select_rows(np.arange(_ROW_COUNT)),
        target.select_rows(
            np.arange(_ROW_COUNT, min(len(target.y), _ROW_COUNT + _MAX_TEST_ROW_COUNT))
        ),
    )
    scaler = StandardScaler().fit(np.vstack([parts[0].x, parts[1].x]))
    return Split(*(LabeledRows(scaler.transform(x), y) for x, y in parts))


def make_tilt_shift(load_table: TableLoader, slope: float) -> Shift:
    """Assign each row to the target with a probability that is logistic in a random direction."""

    def split_rows(data_directory: Path, rng: np.random.Generator) -> DomainPair:
        rows = load_table(data_directory)
        projection = scale(scale(rows.x) @ rng.standard_normal(rows.x.shape[1]))
        return rows.partition_rows(rng.random(len(projection)) < expit(slope * projection))

    return split_rows


def make_table_shift(load_source: TableLoader, load_target: TableLoader) -> Shift:
    """Use one table as the source, and another as the target."""
    return lambda data_directory, rng: (load_source(data_directory), load_target(data_directory))


def make_airfoil_shift(column_index: int, threshold: float) -> Shift:
    """Use the airfoil rows whose feature exceeds `threshold` as the target."""

    def split_rows(data_directory: Path, rng: np.random.Generator) -> DomainPair:
        rows = _load_airfoil(data_directory)
        return rows.partition_rows(rows.x[:, column_index] > threshold)

    return split_rows


def make_season_shift(season: int) -> Shift:
    """Use the bike rentals of `season` as the target, and the other seasons as the source."""

    def split_rows(data_directory: Path, rng: np.random.Generator) -> DomainPair:
        return _load_bike(data_directory).partition_rows(_load_seasons(data_directory) == season)

    return split_rows


def load_amazon_to_caltech(data_directory: Path, rng: np.random.Generator) -> DomainPair:
    """Load images of ten object classes, as 20 principal components of their visual words."""
    domains = ("amazon", "caltech")
    images = [datasets.load_office_caltech(data_directory, domain) for domain in domains]
    pca = PCA(20, svd_solver="full").fit(np.vstack(images))
    source, target = (
        LabeledRows(pca.transform(x), datasets.load_office_caltech_classes(data_directory, domain))
        for x, domain in zip(images, domains, strict=True)
    )
    return source, target


def make_misspecified_shift(distance: float) -> Shift:
    """Generate a narrower target, shifted along the two columns where the label is nonlinear."""

    def generate_rows(data_directory: Path, rng: np.random.Generator) -> DomainPair:
        x = rng.standard_normal((2, _ROW_COUNT + _MAX_TEST_ROW_COUNT, 10))
        x[1] *= 0.8
        x[1, :, :2] += distance
        y = x[..., 0] ** 2 + np.abs(x[..., 1]) + 0.3 * x[..., 2:].sum(axis=-1)
        y += 0.3 * rng.standard_normal(y.shape)
        return LabeledRows(x[0], y[0]), LabeledRows(x[1], y[1])

    return generate_rows


def binarize_labels(threshold: float, load_table: TableLoader) -> TableLoader:
    """Return a loader whose class label is whether the original label exceeds `threshold`."""
    return lambda data_directory: LabeledRows(
        load_table(data_directory).x, (load_table(data_directory).y > threshold).astype(int)
    )


@cache
def _load_wine(color: str, data_directory: Path) -> LabeledRows:
    """Load the wines, labeled with their quality scores."""
    quality = datasets.load_column(data_directory, f"wine_quality/{color}", "quality")
    return LabeledRows(datasets.load_wine(data_directory, color), quality)


@cache
def _load_bike(data_directory: Path) -> LabeledRows:
    """Load the hours, labeled with their rental counts."""
    return LabeledRows(
        datasets.load_bike(data_directory)[0],
        datasets.load_column(data_directory, "bike_sharing/hour", "cnt"),
    )


@cache
def _load_airfoil(data_directory: Path) -> LabeledRows:
    """Load the wind-tunnel runs, labeled with their sound pressures."""
    pressure = datasets.load_column(data_directory, "airfoil/airfoil", "sound_pressure_db")
    return LabeledRows(datasets.load_airfoil(data_directory)[0], pressure)


@cache
def _load_digits(data_directory: Path) -> LabeledRows:
    """Load 16 principal components of the digit images, labeled with their digits."""
    x, digit = load_digits(return_X_y=True)
    return LabeledRows(PCA(16, svd_solver="full").fit_transform(x), digit)


@cache
def _load_seasons(data_directory: Path) -> Array:
    return datasets.load_bike(data_directory)[1]


_load_white_wine, _load_red_wine = partial(_load_wine, "white"), partial(_load_wine, "red")

SUITES: dict[str, dict[str, Shift]] = {
    "tuning": {
        "white to red wine": make_table_shift(_load_white_wine, _load_red_wine),
        "bike to summer": make_season_shift(3),
        "airfoil by chord": make_airfoil_shift(2, 0.12),
        "airfoil, tilt 2": make_tilt_shift(_load_airfoil, 2),
        "white wine, tilt 1": make_tilt_shift(_load_white_wine, 1),
        "bike, tilt 3": make_tilt_shift(_load_bike, 3),
        "white wine > 5, tilt 2": make_tilt_shift(binarize_labels(5, _load_white_wine), 2),
        "digits > 4, tilt 2": make_tilt_shift(binarize_labels(4, _load_digits), 2),
    },
    "held-out": {
        "red to white wine": make_table_shift(_load_red_wine, _load_white_wine),
        "bike to winter": make_season_shift(1),
        "airfoil by velocity": make_airfoil_shift(3, 45),
        "airfoil, tilt 3": make_tilt_shift(_load_airfoil, 3),
        "red wine, tilt 2": make_tilt_shift(_load_red_wine, 2),
        "bike, tilt 1": make_tilt_shift(_load_bike, 1),
        "bike > 142, tilt 2": make_tilt_shift(binarize_labels(142, _load_bike), 2),
        "amazon to caltech": load_amazon_to_caltech,
    },
    "no-shift": {
        "airfoil": make_tilt_shift(_load_airfoil, 0),
        "white wine": make_tilt_shift(_load_white_wine, 0),
        "bike": make_tilt_shift(_load_bike, 0),
        "digits > 4": make_tilt_shift(binarize_labels(4, _load_digits), 0),
    },
    "misspecified": {
        "shift 1": make_misspecified_shift(1.0),
        "shift 1.5": make_misspecified_shift(1.5),
    },
}
