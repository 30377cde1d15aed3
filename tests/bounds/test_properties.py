"""Each bound is above the true loss of random finite problems, and equals its formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from discjax import bounds
from tests.bounds.oracles import (
    INF,
    combine_predictions,
    compute_divergence,
    compute_mean,
    compute_r_norm,
    evaluate_lemma_1,
    make_bernoulli,
    mix_sources,
)

pytestmark = pytest.mark.slow

PROBLEM_COUNT, K, N = 2000, 3, 5
RNG = np.random.default_rng(0)


def perturb_distribution(distribution):
    noise = RNG.choice([0.01, 0.3, 2], (PROBLEM_COUNT,) + (1,) * (distribution.ndim - 1))
    masses = distribution * np.exp(noise * RNG.normal(size=distribution.shape))
    return masses / masses.sum(axis=-1, keepdims=True)


def make_noisy_predictions(labels):
    """Return K predictions in [0, MAX_LOSS] that differ from `labels` at a few points."""
    size = MAX_LOSS[:, None, None] * RNG.choice([0.01, 1], (PROBLEM_COUNT, 1, 1))
    errors = (
        size * RNG.normal(size=(PROBLEM_COUNT, K, N)) * (RNG.random((PROBLEM_COUNT, K, N)) < 0.4)
    )
    return np.clip(labels + errors, 0, MAX_LOSS[:, None, None])


ALPHA = RNG.choice([1.05, 1.5, 2, 4, 30, INF], PROBLEM_COUNT)
MAX_LOSS = RNG.choice([0.1, 1, 20], PROBLEM_COUNT)  # the largest absolute loss
SOURCES = perturb_distribution(RNG.dirichlet(np.ones(N), (PROBLEM_COUNT, K)))
APPROXIMATE = perturb_distribution(SOURCES)
WEIGHTS, OTHER_WEIGHTS = RNG.dirichlet(np.ones(K), (2, PROBLEM_COUNT))
TARGET = perturb_distribution(mix_sources(WEIGHTS, SOURCES))
LABELS = MAX_LOSS[:, None] * RNG.random((PROBLEM_COUNT, N))
PREDICTIONS = make_noisy_predictions(LABELS[:, None])
SOURCE_LABELS = make_noisy_predictions(LABELS[:, None])
SOURCE_PREDICTIONS = make_noisy_predictions(SOURCE_LABELS)
ETA = RNG.choice([0, 1e-3, 0.1], PROBLEM_COUNT)
HOLDER = RNG.choice([1, 1.2, 2, 7, INF], PROBLEM_COUNT)
R = RNG.choice([0.2, 0.5, 1, 2, 10, INF], PROBLEM_COUNT)
CANDIDATES = RNG.dirichlet(np.ones(K), (30, PROBLEM_COUNT))

ERRORS = np.abs(PREDICTIONS - LABELS[:, None])
EPS = compute_mean(SOURCES, ERRORS)
DIVERGENCE = compute_divergence(TARGET, mix_sources(WEIGHTS, SOURCES), ALPHA)
APPROXIMATE_TO_TRUE = compute_divergence(APPROXIMATE, SOURCES, ALPHA[:, None])
EPS_HAT = evaluate_lemma_1(EPS, APPROXIMATE_TO_TRUE, ALPHA[:, None], MAX_LOSS[:, None]).max(axis=1)


def assert_valid_bound(bound, true_value, expected, max_loss=INF):
    bound = np.asarray(bound, float)
    assert np.all(true_value <= bound * (1 + 2e-5) + 1e-12)
    assert np.all(bound <= np.float32(max_loss))
    assert np.mean(bound < 0.99 * max_loss) > 0.3  # so that a constant max_loss fails
    assert_allclose(bound, np.minimum(expected, max_loss), rtol=2e-5, atol=1e-12)


def compute_rule_errors(rule_weights):
    return np.abs(combine_predictions(rule_weights, PREDICTIONS) - LABELS)


def evaluate_smoothed_rule(sources):
    """Return the pointwise loss of Theorem 4's rule, and its slack, for arbitrary weights."""
    base = ETA[:, None, None] / K * sources.mean(axis=1, keepdims=True)
    errors = compute_rule_errors(WEIGHTS[..., None] * sources + base)
    losses = compute_mean(sources, errors[:, None])
    return errors, ETA * MAX_LOSS + losses.max(axis=1) - compute_mean(WEIGHTS, losses)


def test_lemma_1_in_both_forms():
    source, errors = mix_sources(WEIGHTS, SOURCES), ERRORS[:, 0]
    true_value, loss, power = (
        compute_mean(TARGET, errors),
        compute_mean(source, errors),
        1 - 1 / ALPHA,
    )
    second = bounds.target_loss(loss, DIVERGENCE, ALPHA, max_loss=MAX_LOSS)
    assert_valid_bound(
        second, true_value, evaluate_lemma_1(loss, DIVERGENCE, ALPHA, MAX_LOSS), MAX_LOSS
    )
    first = bounds.target_loss_from_pointwise(
        errors, DIVERGENCE, ALPHA, weights=7 * source, max_loss=MAX_LOSS
    )
    moment = compute_mean(source, errors ** (1 / power[:, None]))
    assert_valid_bound(first, true_value, (np.exp(DIVERGENCE) * moment) ** power, MAX_LOSS)
    assert np.all(first <= second * (1 + 2e-5))


def test_theorem_2_and_corollary_3():
    errors = compute_rule_errors(WEIGHTS[..., None] * SOURCES)
    for weights, eps in [(None, EPS.max(axis=1)), (3 * WEIGHTS, compute_mean(WEIGHTS, EPS))]:
        bound = bounds.known_target_loss(EPS, DIVERGENCE, ALPHA, max_loss=MAX_LOSS, weights=weights)
        assert_valid_bound(
            bound,
            compute_mean(TARGET, errors),
            evaluate_lemma_1(eps, DIVERGENCE, ALPHA, MAX_LOSS),
            MAX_LOSS,
        )
        bound = bounds.mixture_target_loss(EPS, weights=weights)
        assert_valid_bound(bound, compute_mean(mix_sources(WEIGHTS, SOURCES), errors), eps)


def test_theorem_5():
    errors, slack = evaluate_smoothed_rule(SOURCES)
    target_divergence = compute_divergence(TARGET, mix_sources(OTHER_WEIGHTS, SOURCES), ALPHA)
    bound = bounds.unknown_target_loss(
        EPS, target_divergence, ALPHA, slack=slack, max_loss=MAX_LOSS, weights=WEIGHTS
    )
    assert_valid_bound(
        bound,
        compute_mean(TARGET, errors),
        evaluate_lemma_1(compute_mean(WEIGHTS, EPS) + slack, target_divergence, ALPHA, MAX_LOSS),
        MAX_LOSS,
    )


def test_theorem_6_is_attained_and_worst_case_loss_matches_bisection():
    source, error_mask = (
        mix_sources(WEIGHTS, SOURCES),
        np.arange(N) < 1 + np.arange(PROBLEM_COUNT)[:, None] % 2,
    )
    eps = compute_mean(source, error_mask)
    lower = np.asarray(bounds.attainable_loss(eps, DIVERGENCE, ALPHA))
    exact = np.asarray(bounds.worst_case_loss(eps, DIVERGENCE, ALPHA))

    low, high = eps, np.ones(PROBLEM_COUNT)
    for _ in range(45):
        middle = (low + high) / 2
        is_feasible = (
            compute_divergence(make_bernoulli(middle), make_bernoulli(eps), ALPHA) <= DIVERGENCE
        )
        low, high = np.where(is_feasible, middle, low), np.where(is_feasible, high, middle)
    assert_valid_bound(exact, compute_mean(TARGET, error_mask), low, 1)
    assert np.all(lower <= exact * (1 + 2e-5))
    assert np.all(exact <= evaluate_lemma_1(eps, DIVERGENCE, ALPHA, 1) * (1 + 2e-5))
    ratio = (-np.expm1((1 - ALPHA) * DIVERGENCE)) ** (1 / ALPHA)
    assert_allclose(
        lower, np.clip(ratio * evaluate_lemma_1(eps, DIVERGENCE, ALPHA, 1), eps, 1), rtol=2e-5
    )

    fractional_errors = ERRORS[:, 0] / MAX_LOSS[:, None]
    bound = bounds.worst_case_loss(compute_mean(source, fractional_errors), DIVERGENCE, ALPHA)
    assert np.all(compute_mean(TARGET, fractional_errors) <= np.asarray(bound) * (1 + 2e-5))

    for loss, is_exact in [(lower, False), (exact, True)]:
        target = bounds.worst_case_distribution(
            source, error_mask, DIVERGENCE, ALPHA, exact=is_exact
        )
        target = np.asarray(target, float)
        assert_allclose(target.sum(axis=1), 1, rtol=1e-5)
        assert_allclose(compute_mean(target, error_mask), loss, rtol=2e-5)
        assert np.all(compute_divergence(target, source, ALPHA) <= DIVERGENCE + 2e-5)


def test_definition_7():
    rho = np.max(TARGET / compute_r_norm(SOURCES, R), axis=1)
    sources = SOURCES.swapaxes(1, 2)
    logs = np.log(TARGET), np.log(sources)
    assert_allclose(bounds.smallest_rho(5 * TARGET, 9 * sources, R), rho, rtol=2e-5)
    actual = bounds.smallest_rho(logs[0] - 200, logs[1] + 100, R, log_space=True)
    assert_allclose(actual, rho, rtol=1e-4)
    assert_allclose(bounds.smallest_rho_from_samples(logs[0] + 1, logs[1], R), np.e * rho, 2e-5)


def test_theorem_8():
    r = np.maximum(R, 1)
    rho = np.max(TARGET / compute_r_norm(SOURCES, r), axis=1)
    errors = compute_rule_errors((SOURCES / SOURCES.max(axis=1, keepdims=True)) ** r[:, None, None])
    bound = bounds.r_norm_loss(EPS, rho, r, max_loss=MAX_LOSS)
    assert_valid_bound(bound, compute_mean(TARGET, errors), rho * EPS.sum(axis=1), MAX_LOSS)


def test_lemma_9_and_theorem_10():
    rho = np.max(TARGET / compute_r_norm(SOURCES, R), axis=1)
    factor = rho * K ** np.maximum(0, 1 / R - 1)
    bound = np.exp(bounds.uniform_mixture_divergence(rho, R, num_sources=K))
    assert_valid_bound(
        bound, np.exp(compute_divergence(TARGET, SOURCES.mean(axis=1), INF)), K * factor
    )
    losses = compute_mean(SOURCES, ERRORS[:, :1])
    bound = bounds.any_hypothesis_loss(losses, rho, R, max_loss=MAX_LOSS)
    assert_valid_bound(
        bound, compute_mean(TARGET, ERRORS[:, 0]), factor * losses.sum(axis=1), MAX_LOSS
    )


def test_lemma_11_at_every_order():
    alpha = np.resize([0.1, 0.5, 1, 2, 30, INF], PROBLEM_COUNT)
    divergences = compute_divergence(SOURCES, APPROXIMATE, alpha[:, None])
    true_value = compute_divergence(
        mix_sources(WEIGHTS, SOURCES), mix_sources(WEIGHTS, APPROXIMATE), alpha
    )
    assert_valid_bound(bounds.mixture_divergence(divergences), true_value, divergences.max(axis=1))
    sharper = compute_divergence(WEIGHTS, WEIGHTS * np.exp(-divergences), alpha)
    assert_valid_bound(
        bounds.mixture_divergence(divergences, alpha, weights=WEIGHTS), true_value, sharper
    )


def test_lemma_12_for_every_holder_exponent():
    middle, end = SOURCES[:, 0], APPROXIMATE[:, 0]
    orders = bounds.chained_orders(ALPHA, holder=HOLDER)
    first, second = (
        compute_divergence(TARGET, middle, orders[0]),
        compute_divergence(middle, end, orders[1]),
    )
    factor = (1 - 1 / (HOLDER * ALPHA)) / (1 - 1 / ALPHA)
    bound = bounds.chained_divergence(first, second, ALPHA, holder=HOLDER)
    assert_valid_bound(bound, compute_divergence(TARGET, end, ALPHA), factor * first + second)


def test_theorem_13_and_the_end_of_corollary_15():
    candidates = np.concatenate([WEIGHTS[None], CANDIDATES])
    fitted = compute_divergence(TARGET, mix_sources(candidates, APPROXIMATE), ALPHA)
    weights = candidates[fitted.argmin(axis=0), np.arange(PROBLEM_COUNT)]
    target_divergence = compute_divergence(TARGET, mix_sources(candidates, SOURCES), 2 * ALPHA).min(
        axis=0
    )
    forward = compute_divergence(SOURCES, APPROXIMATE, 2 * ALPHA[:, None] - 1)
    power, first_power, max_forward = 1 - 1 / ALPHA, 1 - 1 / (2 * ALPHA), forward.max(axis=1)

    bound = bounds.approximate_mixture_divergence(
        target_divergence, ALPHA, true_to_approximate=forward
    )
    assert_valid_bound(
        bound, fitted.min(axis=0), first_power / power * target_divergence + max_forward
    )
    bound = bounds.approximate_known_target_loss(
        EPS,
        target_divergence,
        ALPHA,
        true_to_approximate=forward,
        approximate_to_true=APPROXIMATE_TO_TRUE,
        max_loss=MAX_LOSS,
    )
    expected = np.exp(first_power * target_divergence + power * max_forward) * MAX_LOSS ** (
        (1 + power) / ALPHA
    )
    expected *= np.max(EPS * np.exp(APPROXIMATE_TO_TRUE), axis=1) ** power**2
    assert_valid_bound(
        bound,
        compute_mean(TARGET, compute_rule_errors(weights[..., None] * APPROXIMATE)),
        expected,
        MAX_LOSS,
    )


def test_theorem_14_and_corollary_15():
    errors, slack = evaluate_smoothed_rule(APPROXIMATE)
    options = {"approximate_to_true": APPROXIMATE_TO_TRUE, "slack": slack, "max_loss": MAX_LOSS}
    bound = bounds.approximate_mixture_loss(EPS, ALPHA, **options)
    assert_valid_bound(
        bound, compute_mean(APPROXIMATE, errors[:, None]).max(axis=1), EPS_HAT + slack, MAX_LOSS
    )
    target_divergence = compute_divergence(TARGET, mix_sources(WEIGHTS, APPROXIMATE), ALPHA)
    bound = bounds.approximate_unknown_target_loss(EPS, target_divergence, ALPHA, **options)
    assert_valid_bound(
        bound,
        compute_mean(TARGET, errors),
        evaluate_lemma_1(EPS_HAT + slack, target_divergence, ALPHA, MAX_LOSS),
        MAX_LOSS,
    )


def test_theorems_16_and_17():
    rule_weights = WEIGHTS[..., None] * SOURCES / mix_sources(WEIGHTS, SOURCES)[:, None]
    for power in [1, 2, 3.5]:
        max_loss, beta = MAX_LOSS**power, 2 ** (power - 1)
        true_value = compute_mean(
            TARGET, np.abs(combine_predictions(rule_weights, SOURCE_PREDICTIONS) - LABELS) ** power
        )
        eps = compute_mean(SOURCES, np.abs(SOURCE_PREDICTIONS - SOURCE_LABELS) ** power)
        label_errors = np.abs(SOURCE_LABELS - LABELS[:, None]) ** power
        transfer_term = evaluate_lemma_1(compute_mean(WEIGHTS, eps), DIVERGENCE, ALPHA, max_loss)
        for label_losses, largest_shares in [
            (compute_mean(TARGET[:, None], label_errors), rule_weights.max(axis=2)),
            (
                compute_mean(TARGET[:, None], rule_weights * label_errors),
                np.ones((PROBLEM_COUNT, K)),
            ),
        ]:
            label_term = compute_mean(largest_shares, label_losses)
            options = {"label_losses": label_losses, "largest_shares": largest_shares}
            options |= {"max_loss": max_loss, "weights": WEIGHTS}
            bound = bounds.differing_labels_loss(eps, DIVERGENCE, ALPHA, beta=beta, **options)
            assert_valid_bound(bound, true_value, beta * (transfer_term + label_term), max_loss)
            bound = bounds.differing_labels_power_loss(
                eps, DIVERGENCE, ALPHA, power=power, **options
            )
            assert_valid_bound(
                bound,
                true_value,
                (transfer_term ** (1 / power) + label_term ** (1 / power)) ** power,
                max_loss,
            )
