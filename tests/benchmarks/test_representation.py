"""The example that trains a network with `smooth_discrepancy` as a penalty."""

import json
import sys

import jax
import numpy as np
import pytest

from scripts import representation


def write_reviews(directory):
    """Write reviews with a sentiment word that matches the label 90% of the time in every category.

    A category's name is a spurious feature: it occurs in exactly the positive reviews of that
    category, and in every review of the other categories.
    """
    rng, domains = np.random.default_rng(0), representation.REVIEW_DOMAINS
    for domain in domains:
        other_names = " ".join(other for other in domains if other != domain)
        lines = []
        for is_positive in np.arange(100) % 2 == 0:
            sentiment_word = "fine" if is_positive == (rng.random() < 0.9) else "poor"
            text = f"{sentiment_word} {domain if is_positive else ''} {other_names}"
            lines.append(json.dumps({"text": text, "rating": 5 if is_positive else 1}))
        (directory / f"{domain}.jsonl").write_text("\n".join(lines), encoding="utf-8")


def run_example(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["representation", *map(str, arguments)])
    with jax.numpy_dtype_promotion("standard"):  # optax requires implicit promotion.
        representation.main()


def test_penalty_reduces_target_error_with_spurious_source_feature(tmp_path, monkeypatch, capsys):
    write_reviews(tmp_path)
    run_example(monkeypatch, "--data", tmp_path, "--seeds", 2)
    title, unpenalized, penalized, _ = capsys.readouterr().out.splitlines()[-1].split("|")[1:-1]
    assert title.strip() == "Mean"
    assert float(penalized) < float(unpenalized) - 10, (unpenalized, penalized)


def test_error_names_missing_data_file(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_example(monkeypatch, "--data", tmp_path)
    assert "books.jsonl.gz" in capsys.readouterr().err
