"""The tables, tasks and methods of the `multi-source` command. Requires scikit-learn."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import scale

from benchmarks.problems import datasets
from discjax.estimators import MultiSourceClassifier, MultiSourceRegressor

_MAX_SOURCE_ROW_COUNT = 1000  # per domain
_MAX_TARGET_ROW_COUNT = 600
_MIXTURE_WEIGHTS = (0.7, 0.3)


class DomainTable(NamedTuple):
    """Labeled rows of several domains, and the learners to evaluate on them."""

    x: Any
    y: np.ndarray
    domains: np.ndarray
    learners: dict[str, Any]


class Task(NamedTuple):
    """Row indices of a table. Fits receive no labels of `target`, and no rows of `test`."""

    kind: str
    name: str
    source: np.ndarray
    target: np.ndarray
    test: np.ndarray


def generate_tasks(domains: np.ndarray, seed: int) -> Iterator[Task]:
    """Yield each domain as an unseen target, then as a target mixed with the next domain."""
    rng, names = np.random.default_rng(seed), np.unique(domains).tolist()
    halves = [np.array_split(rng.permutation(np.flatnonzero(domains == name)), 2) for name in names]
    training = [first_half[:_MAX_SOURCE_ROW_COUNT] for first_half, _ in halves]
    held_out = [second_half for _, second_half in halves]
    for index, name in enumerate(names):
        source = np.concatenate(training[:index] + training[index + 1 :])
        target = training[index][:_MAX_TARGET_ROW_COUNT]
        yield Task("new domain", name, source, target, held_out[index])
    for index, name in enumerate(names):
        next_index = (index + 1) % len(names)
        parts = list(zip((held_out[index], held_out[next_index]), _MIXTURE_WEIGHTS, strict=True))
        row_count = min(2 * _MAX_TARGET_ROW_COUNT, *(len(rows) / weight for rows, weight in parts))
        mixed = np.concatenate([rows[: int(row_count * weight)] for rows, weight in parts])
        target, test = np.array_split(rng.permutation(mixed), 2)
        source = np.concatenate(training)
        yield Task("mixture", f"{name} + {names[next_index]}", source, target, test)


def compute_test_errors(table: DomainTable, task: Task, learner: Any) -> dict[str, float]:
    """Return each method's mean squared error, or Brier score, on the task's test rows."""
    x, y, domains = table.x[task.source], table.y[task.source], table.domains[task.source]
    x_test, y_test, classes = table.x[task.test], table.y[task.test, None], np.unique(table.y)
    if is_classifier(learner):
        y_test = y_test == classes

    def predict_test_rows(model: Any) -> np.ndarray:
        if is_classifier(learner):
            return model.predict_proba(x_test) @ (model.classes_[:, None] == classes)
        return model.predict(x_test)[:, None]

    def compute_error(predictions: np.ndarray) -> float:
        return float(np.mean(np.sum((predictions - y_test) ** 2, axis=1)))

    estimator = (MultiSourceClassifier if is_classifier(learner) else MultiSourceRegressor)(learner)
    domain_masks = [domains == name for name in np.unique(domains)]
    source_predictions = [
        predict_test_rows(clone(learner).fit(x[mask], y[mask])) for mask in domain_masks
    ]
    target = table.x[task.target]
    return {
        "with X_target": compute_error(
            predict_test_rows(estimator.fit(x, y, domains=domains, X_target=target))
        ),
        "without": compute_error(predict_test_rows(estimator.fit(x, y, domains=domains))),
        "average": compute_error(np.mean(source_predictions, axis=0)),
        "best single": min(map(compute_error, source_predictions)),
        "pooled": compute_error(predict_test_rows(clone(learner).fit(x, y))),
    }


def load_sentiment_table(data_directory: Path) -> DomainTable:
    """Load tf-idf rows of distinct reviews, labeled by rating. Domains are product categories."""
    reviews = zip(datasets.REVIEW_DOMAINS, datasets.load_reviews(data_directory), strict=True)
    labels_by_text = {
        text: (rating, domain)
        for domain, domain_reviews in reviews
        for text, rating in domain_reviews
    }
    ratings, domains = map(np.array, zip(*labels_by_text.values(), strict=True))
    x = TfidfVectorizer(min_df=5, sublinear_tf=True).fit_transform(labels_by_text)
    return DomainTable(x, ratings, domains, {"ridge": Ridge()})


def load_bike_table(data_directory: Path) -> DomainTable:
    """Load hourly bike rentals. Domains are seasons."""
    x, season = datasets.load_bike(data_directory)
    rental_counts = datasets.load_column(data_directory, "bike_sharing/hour", "cnt")
    names = np.array(["winter", "spring", "summer", "autumn"])[season.astype(int) - 1]
    return DomainTable(scale(x), rental_counts, names, _create_regressors())


def load_image_table(data_directory: Path) -> DomainTable:
    """Load images of ten object classes. Domains are the image collections."""
    names = datasets.IMAGE_DOMAINS
    labels = [datasets.load_office_caltech_classes(data_directory, name) for name in names]
    # Dividing the features by 10 strengthens the default regularization.
    x = (
        scale(np.vstack([datasets.load_office_caltech(data_directory, name) for name in names]))
        / 10
    )
    domains = np.repeat(names, list(map(len, labels)))
    forest = RandomForestClassifier(20, min_samples_leaf=3, random_state=0)
    learners = {"logistic": LogisticRegression(), "forest": forest}
    return DomainTable(x, np.concatenate(labels), domains, learners)


def load_airfoil_table(data_directory: Path) -> DomainTable:
    """Load sound pressures. Domains are wind speeds."""
    x, _ = datasets.load_airfoil(data_directory)
    pressure = datasets.load_column(data_directory, "airfoil/airfoil", "sound_pressure_db")
    speed = x[:, datasets.AIRFOIL_FEATURES.index("velocity_m_s")].astype(str)
    return DomainTable(scale(x), pressure, speed, _create_regressors())


def _create_regressors() -> dict[str, Any]:
    forest = RandomForestRegressor(10, min_samples_leaf=3, max_features=0.5, random_state=0)
    return {"ridge": Ridge(), "forest": forest}


TABLE_LOADERS: dict[str, Callable[[Path], DomainTable]] = {
    "sentiment": load_sentiment_table,
    "bike": load_bike_table,
    "office-caltech": load_image_table,
    "airfoil": load_airfoil_table,
}
