"""The benchmark problems. A discrepancy problem is a float64 source and target, one row per point.

The ``generate_*`` and ``load_*`` functions build the fixed cases. The solver's defaults are tuned
on the main suite, and nothing may be tuned on the held-out suite. The ``sample_*`` functions are
families of random problems, each with a numerical difficulty that occurs in real tables.

>>> source, target = load_case("gauss-200x10")
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy import special

from benchmarks.problems import datasets
from benchmarks.problems.datasets import Array

type Samples = tuple[Array, Array]

_MIXTURE_DIMENSION = 5
_TARGET_COMPONENT_COUNT = 8


@dataclass(frozen=True)
class Case:
    """A problem's factory function, and the relative accuracy required of it in float64."""

    factory: Callable[..., Samples]
    needs_data: bool = False
    float64_rtol: float = 1e-6

    def build_samples(self, data_directory: Path | str | None) -> Samples:
        """Build the samples. `data_directory` is used only if `needs_data` is true."""
        arguments = [Path(data_directory)] if self.needs_data and data_directory else []
        source, target = self.factory(*arguments)
        return np.ascontiguousarray(source), np.ascontiguousarray(target)


def load_case(name: str, data_directory: Path | str | None = None) -> Samples:
    """Build the samples of the case `name`. Generated cases need no `data_directory`."""
    if CASES[name].needs_data and data_directory is None:
        raise ValueError(f"case {name!r} requires data_directory; see docs/benchmarks.md")
    return CASES[name].build_samples(data_directory)


def generate_gaussian(
    row_count: int, column_count: int, *, shift: float = 0.5, seed: int = 0
) -> Samples:
    """Generate a standard normal source, and a target under an affine map of size `shift`."""
    rng = np.random.default_rng(seed)
    source = rng.standard_normal((row_count, column_count))
    return source, _apply_random_affine_map(
        rng.standard_normal((row_count, column_count)), shift, rng
    )


def generate_gaussian_series(row_count: int, column_count: int) -> Samples:
    """Generate Gaussian samples with a shift of 1, whose map does not depend on `row_count`."""
    source, target = np.random.default_rng(0).standard_normal((2, row_count, column_count))
    return source, _apply_random_affine_map(target, 1.0, np.random.default_rng(1))


def generate_skewed(row_count: int, column_count: int, *, seed: int = 0) -> Samples:
    """Generate Gaussian samples with a power-law spectrum and log-normal row scales."""
    source, target = generate_gaussian(row_count, column_count, seed=seed)
    row_scales = np.exp(0.5 * np.random.default_rng([seed, 1]).standard_normal((2, row_count, 1)))
    spectrum = np.arange(1, column_count + 1) ** -0.75
    return source * spectrum * row_scales[0], target * spectrum * row_scales[1]


def generate_heavy_tailed(row_count: int, column_count: int, *, seed: int) -> Samples:
    """Generate shifted samples of multivariate Student's t with 4 degrees of freedom."""
    rng = np.random.default_rng(seed)
    source, target = rng.standard_normal((2, row_count, column_count)) / np.sqrt(
        rng.chisquare(4, (2, row_count, 1)) / 4
    )
    return source, _apply_random_affine_map(target, 0.7, rng)


def generate_low_rank(row_count: int, column_count: int, *, rank: int, seed: int) -> Samples:
    """Generate Gaussian samples in `rank` dimensions, embedded in `column_count` with 1% noise."""
    rng = np.random.default_rng([seed, 1])
    embedding = rng.standard_normal((rank, column_count)) / np.sqrt(column_count)
    source, target = (
        latent @ embedding + 0.01 * rng.standard_normal((row_count, column_count))
        for latent in generate_gaussian(row_count, rank, shift=0.8, seed=seed)
    )
    return source, target


def generate_counts(row_count: int, *, seed: int) -> Samples:
    """Generate unscaled one-hot factors of 6 and 10 levels, and 8 correlated Poisson counts."""
    rng = np.random.default_rng(seed)

    def draw_sample(rate_scale: float) -> Array:
        factors = [
            np.eye(k)[rng.choice(k, row_count, p=rng.dirichlet(np.full(k, 3)))] for k in (6, 10)
        ]
        rates = rate_scale * rng.uniform(0.3, 2, 8) * rng.gamma(4, 0.25, (row_count, 1))
        return np.column_stack([*factors, rng.poisson(rates)])

    return draw_sample(1.0), draw_sample(2.0)


def generate_embeddings(row_count: int, column_count: int, *, seed: int = 0) -> Samples:
    """Generate unit rows from 64 clusters, with a ``j^-0.5`` spectrum."""
    rng = np.random.default_rng(seed)
    spectrum = np.arange(1, column_count + 1) ** -0.5
    centers = rng.standard_normal((64, column_count))
    return _sample_clusters(rng, row_count, centers, spectrum, noise_scale=1.0)


def generate_mixture_log_densities(
    row_count: int, source_count: int, seed: int = 0
) -> tuple[Array, Array]:
    """Return the log-densities of Gaussian sources, and of the target, at samples of the target.

    The target is a mixture of other, narrower Gaussians, so no mixture of the sources equals it.
    """
    rng = np.random.default_rng(seed)
    target_means = rng.normal(size=(_TARGET_COMPONENT_COUNT, _MIXTURE_DIMENSION))
    target_scales = rng.uniform(0.8, 1.0, _TARGET_COMPONENT_COUNT)
    source_means = rng.normal(size=(source_count, _MIXTURE_DIMENSION))
    source_scales = rng.uniform(1.0, 1.5, source_count)
    components = rng.integers(_TARGET_COMPONENT_COUNT, size=row_count)
    noise = rng.normal(size=(row_count, _MIXTURE_DIMENSION))
    x = target_means[components] + target_scales[components, None] * noise
    log_components = _compute_gaussian_log_densities(x, target_means, target_scales)
    log_target = special.logsumexp(log_components - np.log(_TARGET_COMPONENT_COUNT), axis=1)
    return _compute_gaussian_log_densities(x, source_means, source_scales), log_target


def load_sentence_samples(data_directory: Path, *, target: str) -> Samples:
    """Load sentence embeddings of reviews. The source pools the domains other than `target`."""
    embeddings = datasets.load_review_embeddings(data_directory)
    target_rows = embeddings.pop(target)
    return np.vstack(list(embeddings.values())), target_rows


def load_white_to_red_wine(data_directory: Path) -> Samples:
    """Load white wines as the source, and red wines as the target."""
    return _append_constant_column(
        standardize_samples(
            datasets.load_wine(data_directory, "white"), datasets.load_wine(data_directory, "red")
        )
    )


def load_red_to_white_wine(data_directory: Path) -> Samples:
    """Load red wines as the source and white wines as the target, with squared features added."""
    samples = standardize_samples(
        datasets.load_wine(data_directory, "red"), datasets.load_wine(data_directory, "white")
    )
    return _append_constant_column(standardize_samples(*(np.hstack([x, x**2]) for x in samples)))


def load_bike_samples(data_directory: Path) -> Samples:
    """Load the summer hours as the target, and the other seasons as the source."""
    x, season = datasets.load_bike(data_directory)
    return _append_constant_column(standardize_samples(x[season != 3], x[season == 3]))


def load_airfoil_samples(data_directory: Path) -> Samples:
    """Load short chords as the source and long ones as the target, with feature products added."""
    x, chord = datasets.load_airfoil(data_directory)
    x = (x - x.mean(axis=0)) / x.std(axis=0)
    left, right = np.triu_indices(x.shape[1])
    x = np.column_stack([x, x[:, left] * x[:, right]])
    return _append_constant_column(standardize_samples(x[chord < 0.12], x[chord > 0.12]))


def load_tfidf_samples(
    data_directory: Path,
    *,
    source: str,
    target: str,
    row_count: int,
    term_count: int,
    seed: int = 0,
) -> Samples:
    """Load random reviews of two domains, as unit tf-idf rows of the most frequent terms."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    rng = np.random.default_rng(seed)
    texts = []
    for domain in (source, target):
        reviews = datasets.load_review_texts(data_directory, domain)
        texts += [reviews[i] for i in rng.permutation(len(reviews))[:row_count]]
    x = TfidfVectorizer(max_features=term_count).fit_transform(texts).toarray()
    return x[:row_count], x[row_count:]


def load_image_samples(data_directory: Path, *, component_count: int) -> Samples:
    """Load Amazon images as the source and Caltech images as the target, reduced by PCA."""
    images = (
        datasets.load_office_caltech(data_directory, domain) for domain in ("amazon", "caltech")
    )
    return _project_on_principal_components(standardize_samples(*images), component_count)


def load_digit_samples(*, component_count: int) -> Samples:
    """Load digits 0 to 4 as the source and digits 5 to 9 as the target, reduced by PCA."""
    from sklearn.datasets import load_digits

    x, digit = load_digits(return_X_y=True)
    return _project_on_principal_components((x[digit < 5], x[digit >= 5]), component_count)


def standardize_samples(source: Array, target: Array) -> Samples:
    """Scale each column to zero mean and unit variance over the pooled samples."""
    pooled = np.vstack([source, target])
    mean, deviation = pooled.mean(axis=0), pooled.std(axis=0)
    deviation[deviation == 0] = 1
    return (source - mean) / deviation, (target - mean) / deviation


def sample_shifted(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample Gaussians with a random shift from 0.1 to 1.6."""
    return generate_gaussian(
        row_count, column_count, shift=10 ** rng.uniform(-1, 0.2), seed=rng.integers(2**31)
    )


def sample_heavy_tails(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample rows of Student's t with 1.5 to 5 degrees of freedom."""
    degrees_of_freedom = rng.uniform(1.5, 5)
    source, target = (
        x / np.sqrt(rng.chisquare(degrees_of_freedom, (row_count, 1)) / degrees_of_freedom)
        for x in sample_shifted(rng, row_count, column_count)
    )
    return source, target


def sample_categorical(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample a one-hot factor with rare levels, and columns of counts."""
    level_count = max(column_count // 2, 2)
    rates = 10 ** rng.uniform(-1, 1, column_count - level_count)

    def draw_sample() -> Array:
        factor = np.eye(level_count)[
            rng.choice(level_count, row_count, p=rng.dirichlet(np.ones(level_count)))
        ]
        rate_scale = rng.gamma(3, rng.uniform(0.2, 0.5), (row_count, 1))
        return np.column_stack([factor, rng.poisson(rates * rate_scale)])

    return draw_sample(), draw_sample()


def sample_near_duplicates(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample a source whose rows are slightly perturbed copies of a few distinct rows."""
    source, target = sample_shifted(rng, row_count, column_count)
    originals = source[rng.integers(max(row_count // rng.integers(2, 30), 2), size=row_count)]
    return originals + 10 ** rng.uniform(-8, -2) * rng.standard_normal(source.shape), target


def sample_low_rank(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample a shift within a random subspace, with small isotropic noise."""
    rank = int(rng.integers(1, column_count))
    embedding, noise = rng.standard_normal((rank, column_count)), 10 ** rng.uniform(-8, -1)
    source, target = (
        x @ embedding + noise * rng.standard_normal((row_count, column_count))
        for x in sample_shifted(rng, row_count, rank)
    )
    return source, target


def sample_nearly_matched(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample the target from the source with bias and noise, so that the optimum is near 0."""
    source = rng.standard_normal((row_count, column_count))
    odds = np.exp(rng.uniform(0, 1.5) * source[:, 0])
    target = source[rng.choice(row_count, row_count, p=odds / odds.sum())]
    return source, target + 10 ** rng.uniform(-7, -1) * rng.standard_normal(source.shape)


def sample_raw_columns(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample columns of different scales, with means of up to 6 standard deviations."""
    scales, means = 10 ** rng.uniform(-2, 2, column_count), rng.uniform(0, 6, column_count)
    source, target = ((x + means) * scales for x in sample_shifted(rng, row_count, column_count))
    return source, target


def sample_year_column(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample Gaussians whose first column is a calendar year."""
    source, target = sample_shifted(rng, row_count, column_count)
    for x in (source, target):
        x[:, 0] = 2020 + np.round(x[:, 0])
    return source, target


def sample_embeddings(rng: Generator, row_count: int, column_count: int) -> Samples:
    """Sample unit rows from 8 clusters, with a random power-law spectrum."""
    spectrum = np.arange(1, column_count + 1) ** -rng.uniform(0.3, 1)
    centers = rng.standard_normal(column_count) + rng.standard_normal((8, column_count))
    return _sample_clusters(rng, row_count, centers, spectrum, noise_scale=0.7)


def _sample_clusters(
    rng: Generator, row_count: int, centers: Array, spectrum: Array, noise_scale: float
) -> Samples:
    """Sample unit rows around `centers`, with independent cluster proportions in each sample."""

    def draw_sample() -> Array:
        proportions = rng.dirichlet(np.ones(len(centers)))
        x = centers[rng.choice(len(centers), row_count, p=proportions)]
        x = (x + noise_scale * rng.standard_normal(x.shape)) * spectrum
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    return draw_sample(), draw_sample()


def _apply_random_affine_map(x: Array, shift: float, rng: Generator) -> Array:
    column_count = x.shape[1]
    scale = shift / np.sqrt(column_count)
    linear = np.eye(column_count) + scale * rng.standard_normal((column_count, column_count))
    return x @ linear + 2 * scale * rng.standard_normal(column_count)


def _append_constant_column(samples: Samples) -> Samples:
    source, target = (np.column_stack([x, np.ones(len(x))]) for x in samples)
    return source, target


def _project_on_principal_components(samples: Samples, component_count: int) -> Samples:
    pooled = np.vstack(samples)
    axes = np.linalg.eigh(np.cov(pooled, rowvar=False))[1][:, : -component_count - 1 : -1]
    source, target = ((x - pooled.mean(axis=0)) @ axes for x in samples)
    return source, target


def _compute_gaussian_log_densities(x: Array, means: Array, scales: Array) -> Array:
    squared_distances = np.sum(x**2, axis=1)[:, None] - 2 * x @ means.T + np.sum(means**2, axis=1)
    return -squared_distances / (2 * scales**2) - _MIXTURE_DIMENSION * np.log(
        np.sqrt(2 * np.pi) * scales
    )


MAIN_CASES = {
    "gauss-200x10": Case(partial(generate_gaussian, 200, 10)),
    "gauss-1000x30": Case(partial(generate_gaussian, 1000, 30)),
    "mild": Case(partial(generate_gaussian, 2000, 20, shift=0.1)),
    "wine": Case(load_white_to_red_wine, needs_data=True),
    "skewed": Case(partial(generate_skewed, 1000, 100)),
    "bike": Case(load_bike_samples, needs_data=True, float64_rtol=1e-4),
    "tfidf": Case(
        partial(
            load_tfidf_samples, source="books", target="kitchen", row_count=1000, term_count=300
        ),
        needs_data=True,
    ),
    "gauss-100000x20": Case(partial(generate_gaussian, 100_000, 20, shift=1.0)),
}


HELD_OUT_CASES = {
    "heavy-tails": Case(partial(generate_heavy_tailed, 1500, 36, seed=11)),
    "low-rank": Case(partial(generate_low_rank, 1200, 48, rank=12, seed=12)),
    "counts": Case(partial(generate_counts, 12_000, seed=13)),
    "digits": Case(partial(load_digit_samples, component_count=40)),
    "airfoil": Case(load_airfoil_samples, needs_data=True),
    "wine-red": Case(load_red_to_white_wine, needs_data=True),
    "tfidf-dvd": Case(
        partial(
            load_tfidf_samples,
            source="dvd",
            target="electronics",
            row_count=800,
            term_count=60,
            seed=14,
        ),
        needs_data=True,
    ),
    "office-caltech": Case(partial(load_image_samples, component_count=40), needs_data=True),
}


SUITES = {"main": MAIN_CASES, "held-out": HELD_OUT_CASES}
CASES = MAIN_CASES | HELD_OUT_CASES

FAMILIES: dict[str, Callable[[Generator, int, int], Samples]] = {
    "shifted": sample_shifted,
    "heavy_tails": sample_heavy_tails,
    "categorical": sample_categorical,
    "near_duplicates": sample_near_duplicates,
    "low_rank": sample_low_rank,
    "nearly_matched": sample_nearly_matched,
    "raw_columns": sample_raw_columns,
    "year_column": sample_year_column,
    "embeddings": sample_embeddings,
}
