"""Reading both layouts of the sentiment data, encoding the corpus, and the bigram model."""

import gzip
import itertools
import json

import numpy as np
import pytest

from benchmarks.problems.datasets import (
    REVIEW_DOMAINS,
    InputError,
    Review,
    load_reviews,
    read_review_file,
)
from scripts.experiments import sentiment_data
from scripts.experiments.sources import BigramCounts

BLOCK = """<review>
<unique_id>
B01:tom_&_jerry
</unique_id>
<rating>
{rating}.0
</rating>
<title>
A title, which is no part of the text
</title>
<review_text>
{text}
</review_text>
</review>
"""
LINE = '{"rating": 4, "text": "Fine"}\n'


def test_both_layouts_give_same_reviews_from_directory_or_parent(tmp_path):
    expected = [
        [Review(f'Bad "{name}" & dear, < 3 stars', 1), Review("Good", 5)] for name in REVIEW_DOMAINS
    ]
    jsonl_directory, download_directory = (
        tmp_path / "a" / "sentiment",
        tmp_path / "b" / "sorted_data_acl",
    )
    jsonl_directory.mkdir(parents=True)
    for name, reviews in zip(REVIEW_DOMAINS, expected, strict=True):
        records = "".join(json.dumps(review._asdict()) + "\n" for review in reviews)
        (jsonl_directory / f"{name}.jsonl.gz").write_bytes(gzip.compress(records.encode()))
        directory = download_directory / name.replace("kitchen", "kitchen_&_housewares")
        directory.mkdir(parents=True)
        raw = f"Bad &quot;{name}&quot; &  dear,\n\n< 3 stars"
        (directory / "negative.review").write_text(BLOCK.format(rating=1, text=raw))
        (directory / "positive.review").write_text(BLOCK.format(rating=5, text="Good"))
    for directory in [
        jsonl_directory,
        jsonl_directory.parent,
        download_directory,
        download_directory.parent,
    ]:
        assert load_reviews(directory) == expected
    with pytest.raises(InputError, match=r"neither books\.jsonl\.gz.*https://"):
        load_reviews(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.jsonl", ("\ufeff" + LINE + "\n").replace("\n", "\r\n").encode()),
        ("quoted.jsonl", b'{"id": 1, "text": " Fine\\u2028", "rating": "4.0"}'),
        ("root.review", f"<reviews>{BLOCK.format(rating=4, text='Fine')}</reviews>".encode()),
        ("bytes.review", BLOCK.format(rating=4, text="\x1aFine\ufffd").encode()),
    ],
)
def test_encoding_and_format_variants_give_same_review(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (review,) = read_review_file(tmp_path / name)
    assert (sentiment_data.tokenize_text(review.text), review.rating) == (("fine",), 4)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b"", "no reviews"),
        ("a.jsonl", LINE.encode("utf-16"), "save it as UTF-8"),
        ("a.jsonl", LINE.replace("Fine", "Don\u2019t").encode("cp1252"), "save it as UTF-8"),
        ("a.review", BLOCK.format(rating=1, text="Bad").encode("utf-16"), "save it as UTF-8"),
        ("a.review", BLOCK.format(rating=1, text="Bad").encode("utf-16-le"), "save it as UTF-8"),
        ("a.review", BLOCK.format(rating=1, text="Don\u2019t").encode("cp1252"), "as UTF-8"),
        ("a.jsonl", (LINE + LINE[:-5]).encode(), "line 2 is not one JSON value"),
        ("a.jsonl", b'{"text": "Fine"}', 'line 1 is not an object with "text" and "rating"'),
        ("a.jsonl", b'{"text": null, "rating": 1}', "must be a string"),
        ("a.jsonl", b'{"text": "Fine", "rating": NaN}', "from 1 to 5, not nan"),
        ("a.jsonl", b'{"text": "Fine", "rating": 10}', "from 1 to 5, not 10"),
        ("a.jsonl.gz", LINE.encode(), "not a complete gzip file"),
        ("a.jsonl.gz", gzip.compress(LINE.encode(), mtime=0)[:-9], "not a complete gzip file"),
        ("a.review", b"avid:1 your:2 #label#:negative\n", "word counts, not text"),
        ("a.review", (2 * BLOCK.format(rating=1, text="Cut"))[:-25].encode(), "review 2 lacks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_review_file(tmp_path / name)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("tips&notes, &notes; cut&copy R&D &#1 fan", "tips&notes, &notes; cut&copy R&D &#1 fan"),
        ("&lt;b&gt; &#233;&#xE9;&eacute; &amp;quot;", "<b> \u00e9\u00e9\u00e9 &quot;"),
        ("<grin> #label# </grin>", "<grin> #label# </grin>"),
    ],
)
def test_only_complete_entities_are_decoded(tmp_path, raw, expected):
    path = tmp_path / "positive.review"
    path.write_text(BLOCK.format(rating=4, text=raw), encoding="utf-8-sig", newline="\r\n")
    assert read_review_file(path) == [Review(expected, 4)]


def test_composed_and_decomposed_accents_give_same_tokens():
    assert sentiment_data.tokenize_text("cafe\u0301 noir") == sentiment_data.tokenize_text(
        "caf\u00e9 noir"
    )


def test_corpus_drops_duplicates_and_words_missing_from_any_domain():
    first = [Review("Don't buy this book", 1), Review("don\u2019t BUY this book!", 1)]
    second = [Review("Buy, buy this pan", 5), Review("...", 2)]
    for reviews in [[first, second], [first[::-1], second[::-1]]]:
        corpus = sentiment_data.build_corpus(reviews)
        assert (corpus.ratings.tolist(), corpus.domains.tolist()) == ([1, 5], [0, 1])
        assert corpus.counts.toarray().tolist() == [[1, 1], [2, 1]]  # buy, this
        assert [text.tolist() for text in corpus.words] == [[2, 0, 1, 2], [0, 0, 1, 2]]
    assert len(sentiment_data.build_corpus([first + second, second]).ratings) == 2


def test_bigram_probability_matches_manual_calculation():
    """Trained on "0 0" and "0 1", with $ for an end: the pairs are $0 twice, 00, 0$, 01 and 1$."""
    texts = [np.array(text) for text in ([0, 0], [0, 1], [1])]
    lower_order = {"1": 2 / 8, "$": 3 / 8}
    expected = (0.75 * lower_order["1"] / 2) * (0.25 + 0.75 * lower_order["$"])
    assert np.exp(
        BigramCounts.from_texts(texts, 2).compute_log_density(np.array([0, 1]))[2]
    ) == pytest.approx(expected)


def test_bigram_probabilities_sum_to_one_over_all_texts():
    # Word 1 does not occur in training. Longer texts have under 1% of the probability.
    texts = [np.array(text, int) for n in range(11) for text in itertools.product([0, 1], repeat=n)]
    assert (
        0.99
        < np.exp(BigramCounts.from_texts(texts, 2).compute_log_density(np.array([0, 1, 3]))).sum()
        <= 1
    )
