"""The counterexamples of docs/guarantees.md to the published statements, and their corrections."""

import numpy as np
from pytest import approx  # noqa: PT013

from discjax import bounds
from discjax.multi_source.renyi import renyi_entropy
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


def test_thresholded_predictions_can_violate_corollary_3():
    source = np.array([0.1, 0.1, 0.1, 0.7])
    errors = np.array([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 0]])
    combined = errors.mean(axis=0)
    bound = float(bounds.mixture_target_loss(compute_mean(source, errors)))
    assert compute_mean(source, combined > 0.5) == approx(0.3)
    assert compute_mean(source, combined) == approx(bound) == approx(0.2)


def test_entropy_need_not_decrease():
    assert np.asarray(renyi_entropy(make_bernoulli(0.5), [0, 1, 2, INF])) == approx(np.log(2))


def test_lemma_1_fails_with_base_2_and_divergence_in_nats():
    nats = compute_divergence(make_bernoulli(1), make_bernoulli(0.1), 2)
    assert np.sqrt(2**nats * 0.1) == approx(0.702, abs=1e-3)
    assert float(bounds.target_loss(0.1, nats, 2, max_loss=1)) == approx(1)


def test_theorem_6_claims_a_rate_above_1():
    assert np.sqrt((2**2 - 1) * 0.5) == approx(1.2247, abs=1e-4)
    assert bounds.attainable_loss(0.5, np.log(4), 2) == 1
    assert compute_divergence(make_bernoulli(1), make_bernoulli(0.5), 2) <= np.log(4)


def test_the_ratio_after_theorem_6_is_lower_over_upper():
    lower = bounds.attainable_loss(0.01, np.log(2), 2)
    upper = bounds.target_loss(0.01, np.log(2), 2, max_loss=1)
    assert float(lower) / float(upper) == approx((1 - 1 / 2) ** 0.5)


def test_theorem_8_fails_below_order_1():
    sources, target, errors = (
        make_bernoulli([1e-4, 0.5]),
        make_bernoulli(0.5),
        np.array([[1, 0], [0, 0]]),
    )
    rho = np.max(target / compute_r_norm(sources, 0.5))
    assert compute_mean(target, combine_predictions(sources**0.5, errors)) == approx(
        0.00697, abs=1e-5
    )
    assert rho * 2 * 1e-4 == approx(0.00019, abs=1e-5)
    assert np.isnan(bounds.r_norm_loss(compute_mean(sources, errors), rho, 0.5))


def test_lemma_9_and_theorem_10_fail_below_order_2():
    rho = np.max(make_bernoulli(0.3) / compute_r_norm(make_bernoulli([0.3, 0.3]), 1.5 - 1))
    assert rho == approx(1 / 4)
    assert np.log(2 * rho) < 0
    assert float(bounds.uniform_mixture_divergence(rho, 0.5, num_sources=2)) == approx(0, abs=1e-6)
    assert (rho * 2) ** (0.5 / 1.5) == approx(0.794, abs=1e-3)  # for a loss of 1 everywhere
    assert float(bounds.any_hypothesis_loss([1, 1], rho, 0.5)) == approx(1)


def test_lemma_12_and_corollary_15_omit_a_factor():
    target, source, approximate = make_bernoulli([1, 0.1, 0.01])
    first, second = (
        compute_divergence(target, source, 4),
        compute_divergence(source, approximate, 3),
    )
    assert compute_divergence(target, approximate, 2) == approx(4.605, abs=1e-3)
    assert first + second == approx(3.490, abs=1e-3)
    assert float(bounds.chained_divergence(first, second, 2)) == approx(4.641, abs=1e-3)
    bound = bounds.approximate_mixture_divergence(first, 2, true_to_approximate=[second])
    assert float(bound) == approx(4.641, abs=1e-3)


def test_normals_attain_the_corrected_lemma_12():
    def compute_normal_divergence(distance, alpha):
        return alpha * distance**2 / 2

    first, second = compute_normal_divergence(1, 4), compute_normal_divergence(2, 3)
    assert (
        first + second
        < compute_normal_divergence(3, 2)
        == bounds.chained_divergence(first, second, 2)
    )


GRID = make_bernoulli(np.linspace(0, 1, 1001))


def test_theorem_13_has_too_small_an_exponent():
    target, sources, approximate = (
        make_bernoulli(1),
        make_bernoulli([4e-6, 0.01]),
        make_bernoulli([0.002, 0.001]),
    )
    errors = np.array([[1, 0], [0, 0]])
    weights = GRID[compute_divergence(target, mix_sources(GRID, approximate), 2).argmin()]
    assert compute_mean(target, combine_predictions(weights[:, None] * approximate, errors)) == 1

    eps, target_divergence = (
        compute_mean(sources, errors),
        compute_divergence(target, mix_sources(GRID, sources), 4).min(),
    )
    forward, backward = (
        compute_divergence(sources, approximate, 3),
        compute_divergence(approximate, sources, 2),
    )
    other_factors = eps.max() ** 0.25 * np.exp(forward.max() / 2 + backward.max() / 4)
    assert other_factors * np.exp(target_divergence / 2) == approx(0.630, abs=1e-3)
    assert other_factors * np.exp(target_divergence * 3 / 4) == approx(1.992, abs=1e-3)
    bound = bounds.approximate_known_target_loss(
        eps,
        target_divergence,
        2,
        true_to_approximate=forward,
        approximate_to_true=backward,
        max_loss=1,
    )
    assert bound == 1


def test_the_nearest_mixture_depends_on_the_order():
    target, sources = np.array([0.3, 0.6, 0.1]), np.array([[0.1, 0.8, 0.1], [0.3, 0.1, 0.6]])
    best_weights = [
        GRID[compute_divergence(target, mix_sources(GRID, sources), alpha).argmin(), 0]
        for alpha in [2, 4]
    ]
    assert best_weights == approx([0.684, 0.577], abs=1e-3)


def test_theorem_16_needs_max_loss():
    assert (
        evaluate_lemma_1(4, 0, 2, 1) == 2
    )  # the proof's last line, for P = Q and a loss of 4 everywhere
    assert bounds.differing_labels_loss([4] * 4, 0, 2, label_losses=[0] * 4, max_loss=4) == 4


def test_theorem_16_needs_its_factor_k():
    sources = labels = np.eye(4)  # the target's labels are 0
    target = sources.mean(axis=0)
    bound = bounds.differing_labels_loss(
        [0] * 4, 0, 2, label_losses=compute_mean(target, labels), max_loss=4
    )
    assert compute_mean(target, combine_predictions(sources, labels)) == bound == 1
