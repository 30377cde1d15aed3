"""Learn a representation of reviews that transfers to another product category.

    python -m scripts.representation --data DIR

A small network learns the sentiment of one category's reviews. A `dj.smooth_discrepancy` penalty
matches the moments of its hidden layer to those on another category, whose ratings are not used for
training. The data are Multi-Domain Sentiment, in either layout that docs/experiments.md describes.
"""

import argparse
from functools import partial
from itertools import chain, permutations
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.feature_extraction.text import TfidfVectorizer
from tqdm.auto import tqdm

import discjax as dj
from benchmarks.harness.report import format_table
from benchmarks.problems.datasets import REVIEW_DOMAINS, InputError, load_reviews

# The penalty strength is tuned on the labels of one target, so shifts to it are not reported.
TUNING_SHIFTS = [shift for shift in permutations(REVIEW_DOMAINS, 2) if shift[1] == "dvd"]
REPORTED_SHIFTS = [shift for shift in permutations(REVIEW_DOMAINS, 2) if shift not in TUNING_SHIFTS]
PENALTY_STRENGTHS = (0.3, 1.0, 3.0, 10.0)
VOCABULARY_SIZE, HIDDEN_SIZE, BATCH_SIZE, STEP_COUNT = 2000, 16, 128, 200
WEIGHT_DECAY = 1e-4


class ReviewTable(NamedTuple):
    """All categories in one table, so that every shift uses the same compiled program."""

    words: jax.Array
    is_positive: np.ndarray
    domains: np.ndarray


def load_review_table(data_directory):
    """Load the reviews as binary tf-idf rows, with their sentiment labels and categories."""
    by_domain = load_reviews(data_directory)
    texts, ratings = zip(*chain(*by_domain), strict=True)
    domains = np.repeat(REVIEW_DOMAINS, [len(reviews) for reviews in by_domain])
    words = TfidfVectorizer(max_features=VOCABULARY_SIZE, binary=True).fit_transform(texts)
    return ReviewTable(jnp.float32(words.toarray()), np.array(ratings) > 3, domains)


def encode_reviews(parameters, words):
    """Return the hidden layer, with a constant column so that the means are matched too."""
    hidden = jnp.tanh(words @ parameters["encoder"]) / HIDDEN_SIZE**0.5
    return jnp.column_stack([hidden, jnp.ones(len(hidden))])


def compute_loss(parameters, source, is_positive, target, strength):
    """Return the source cross-entropy, plus weight decay and the discrepancy penalty."""
    source, target = encode_reviews(parameters, source), encode_reviews(parameters, target)
    errors = optax.sigmoid_binary_cross_entropy(source @ parameters["head"], is_positive)
    decay = WEIGHT_DECAY * jnp.sum(parameters["encoder"] ** 2)
    return errors.mean() + decay + strength * dj.smooth_discrepancy(source, target, p=2)


@jax.jit
def train_and_predict(parameters, words, batches, strength):
    """Take one step per batch of row indices and labels, and predict which reviews are positive."""
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-2, len(batches[0])))

    def take_step(carry, batch):
        (parameters, state), (source, is_positive, target) = carry, batch
        gradient = jax.grad(compute_loss)(
            parameters, words[source], is_positive, words[target], strength
        )
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(parameters, updates), state), None

    (parameters, _), _ = jax.lax.scan(take_step, (parameters, optimizer.init(parameters)), batches)
    return encode_reviews(parameters, words) @ parameters["head"] > 0


def compute_target_error(reviews, shift, strength, seed):
    """Return the target error in percent. `seed` alone determines the initial point and batches."""
    rng = np.random.default_rng(seed)
    source, target = (np.flatnonzero(reviews.domains == domain) for domain in shift)
    parameters = {
        "encoder": rng.normal(0, 0.1, (reviews.words.shape[1], HIDDEN_SIZE)),
        "head": rng.normal(0, 0.3, HIDDEN_SIZE + 1),
    }
    labeled, unlabeled = (rng.choice(rows, (STEP_COUNT, BATCH_SIZE)) for rows in (source, target))
    batches = labeled, reviews.is_positive[labeled], unlabeled
    predicted = np.asarray(train_and_predict(parameters, reviews.words, batches, strength))
    return 100 * np.mean(predicted[target] != reviews.is_positive[target])


def compute_error_grid(reviews, shifts, strengths, *, seed_count):
    """Return the target errors, with shape (shifts, strengths, seeds)."""
    errors = np.empty((len(shifts), len(strengths), seed_count))
    for i, j, seed in tqdm(np.ndindex(errors.shape), total=errors.size, unit=" networks"):
        errors[i, j, seed] = compute_target_error(reviews, shifts[i], strengths[j], seed)
    return errors


def format_row(title, errors):
    """Format the mean errors without and with the penalty, and their difference."""
    unpenalized, penalized = errors
    change = penalized - unpenalized
    standard_error = change.std(ddof=1) / np.sqrt(len(change))
    change_cell = f"{change.mean():+.1f} +/- {standard_error:.1f}"
    return [title, f"{unpenalized.mean():.1f}", f"{penalized.mean():.1f}", change_cell]


def main():
    """Tune the penalty strength, and print the errors on the other shifts."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the directory of the reviews")
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, 101), metavar="COUNT")
    options = parser.parse_args()
    try:
        reviews = load_review_table(options.data)
    except (InputError, OSError) as error:
        parser.error(str(error))
    compute_errors = partial(compute_error_grid, reviews, seed_count=options.seeds)

    tuning_errors = compute_errors(TUNING_SHIFTS, PENALTY_STRENGTHS).mean(axis=(0, 2))
    strength = PENALTY_STRENGTHS[np.argmin(tuning_errors)]
    errors = compute_errors(REPORTED_SHIFTS, (0.0, strength))

    tuning_summary = ", ".join(
        f"{s:g}: {error:.1f}" for s, error in zip(PENALTY_STRENGTHS, tuning_errors, strict=True)
    )
    print(f"Error on the shifts to dvd, by strength: {tuning_summary}. Chosen: {strength:g}.")
    print("The target's error in percent, and the change's standard error over the seeds:\n")
    rows = [*map(format_row, map(" to ".join, REPORTED_SHIFTS), errors)]
    rows.append(format_row("Mean", errors.mean(axis=0)))
    print(format_table(["Shift", "No penalty", "Penalty", "Change"], rows))


if __name__ == "__main__":
    main()
