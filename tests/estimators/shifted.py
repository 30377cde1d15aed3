"""A covariate shift under which an unweighted linear model has a large target error."""

import numpy as np


def compute_labels(x):
    return x[:, 0] ** 2 + 0.3 * x[:, 1]


_rng = np.random.default_rng(0)
X = _rng.normal(size=(200, 3))
Y = compute_labels(X) + 0.1 * _rng.normal(size=len(X))
X_TARGET, X_TEST = (_rng.normal([1, 0, 0], 0.6, size=(count, 3)) for count in (150, 1000))
Y_TEST = compute_labels(X_TEST)

# One approximate solve, for the tests that do not examine the search.
SINGLE_CANDIDATE_OPTIONS = {
    "kernel": "gaussian",
    "scaling": "standard",
    "min_effective_fraction": [0.3],
    "cv": 2,
}


def compute_error(model, x=X_TEST, y=Y_TEST):
    return np.mean((model.predict(x) - y) ** 2)


def compute_effective_size(weights):
    return weights.sum() ** 2 / np.sum(weights**2)
