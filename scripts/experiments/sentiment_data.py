"""The sentiment corpus: distinct reviews, encoded in the vocabulary common to all domains."""

import argparse
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from benchmarks.problems.datasets import REVIEW_DOMAINS, InputError, Review, load_reviews
from scripts.experiments import common

_QUICK_REVIEW_COUNT = 80  # per domain


class Corpus(NamedTuple):
    """Distinct reviews, in an order that does not depend on the order in the files."""

    words: list[np.ndarray]  # word indices of each review; len(vocabulary) marks an unknown word
    counts: sparse.csr_matrix  # (reviews, vocabulary)
    ratings: np.ndarray
    domains: np.ndarray  # indices into REVIEW_DOMAINS

    def shuffle_by_domain(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Return the row indices of each domain, in random order."""
        return [
            rng.permutation(np.flatnonzero(self.domains == i)) for i in range(len(REVIEW_DOMAINS))
        ]

    @property
    def domain_sizes(self) -> dict[str, int]:
        """The number of reviews in each domain."""
        return {name: int(np.sum(self.domains == i)) for i, name in enumerate(REVIEW_DOMAINS)}

    def require_domain_size(self, min_review_count: int) -> None:
        """Raise `InputError` if a domain has fewer than `min_review_count` reviews."""
        if min(self.domain_sizes.values()) < min_review_count:
            raise InputError(
                f"each domain needs {min_review_count} distinct reviews, got {self.domain_sizes}"
            )


def add_data_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--data`` and ``--quick``, exactly one of which is required."""
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="sorted_data_acl, or a directory of DOMAIN.jsonl.gz",
    )
    common.add_quick_option(group)


def load_corpus(options: argparse.Namespace) -> Corpus:
    """Read the corpus from ``--data``, or generate one for ``--quick``."""
    if options.quick:
        return build_corpus(generate_reviews(np.random.default_rng(options.seed)))
    return build_corpus(load_reviews(options.data))


def tokenize_text(text: str) -> tuple[str, ...]:
    """Split text into lowercase words and numbers, keeping apostrophes inside words."""
    text = unicodedata.normalize("NFC", text).lower()
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return tuple(re.findall(r"[a-z0-9]+(?:'[a-z]+)?", text))


def build_corpus(reviews: list[list[Review]]) -> Corpus:
    """Encode the reviews, keeping one of each set with identical tokens, even across domains."""
    rows = [
        (i, tokenize_text(text), rating)
        for i, domain_reviews in enumerate(reviews)
        for text, rating in domain_reviews
    ]
    distinct = {text: (domain, rating) for domain, text, rating in sorted(rows) if text}
    if not distinct:
        raise InputError("no review contains a word")
    domains, ratings = map(np.array, zip(*distinct.values(), strict=True))
    domain_vocabularies: list[set[str]] = [set() for _ in reviews]
    for text, domain in zip(distinct, domains, strict=True):
        domain_vocabularies[domain].update(text)
    vocabulary = {word: i for i, word in enumerate(sorted(set.intersection(*domain_vocabularies)))}
    if not vocabulary:
        raise InputError("no word occurs in every domain, after duplicates are removed")
    words = [
        np.array([vocabulary.get(word, len(vocabulary)) for word in text]) for text in distinct
    ]
    counts = CountVectorizer(analyzer=list, vocabulary=vocabulary, dtype=float).transform(distinct)
    return Corpus(words, counts, ratings, domains)


def generate_reviews(rng: np.random.Generator) -> list[list[Review]]:
    """Generate reviews in which each domain mostly uses its own topic and sentiment words."""

    def generate_review(domain: int) -> Review:
        rating = rng.choice([1, 2, 4, 5])
        positive_fraction = (rating - 0.5) / 5
        word_kinds = rng.choice(
            ["topic", "good", "bad"],
            30,
            p=[0.6, 0.4 * positive_fraction, 0.4 * (1 - positive_fraction)],
        )
        word_domains = np.where(
            rng.random(30) < 0.7, domain, rng.integers(len(REVIEW_DOMAINS), size=30)
        )
        return Review(" ".join(map("{}{}".format, word_kinds, word_domains)), float(rating))

    return [
        [generate_review(domain) for _ in range(_QUICK_REVIEW_COUNT)]
        for domain in range(len(REVIEW_DOMAINS))
    ]
