"""Readers for the public data sets and their file formats, shared with the experiments.

docs/benchmarks.md describes the layout of the data directory.
"""

import csv
import gzip
import html
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from html.entities import html5
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]

WINE_FEATURES = (
    "fixed_acidity",
    "volatile_acidity",
    "citric_acid",
    "residual_sugar",
    "chlorides",
    "free_sulfur_dioxide",
    "total_sulfur_dioxide",
    "density",
    "ph",
    "sulphates",
    "alcohol",
)
BIKE_FEATURES = (
    "hr",
    "holiday",
    "weekday",
    "workingday",
    "weathersit",
    "temp",
    "atemp",
    "hum",
    "windspeed",
)
AIRFOIL_FEATURES = (
    "frequency_hz",
    "angle_of_attack_deg",
    "chord_length_m",
    "velocity_m_s",
    "displacement_thickness_m",
)
IMAGE_DOMAINS = ("amazon", "caltech", "dslr", "webcam")
REVIEW_DOMAINS = ("books", "dvd", "electronics", "kitchen")
_REVIEW_TAGS = ("rating", "review_text")
_REVIEW_URL = "https://www.cs.jhu.edu/~mdredze/datasets/sentiment/domain_sentiment_data.tar.gz"


class InputError(ValueError):
    """A data file is invalid. The message names the file and the cause."""


class Review(NamedTuple):
    """A product review's text, and its rating from 1 to 5. The rating is NaN if it was not read."""

    text: str
    rating: float = math.nan


def load_wine(data_directory: Path, color: str) -> Array:
    """Return the 11 laboratory measurements of the red or the white wines."""
    table = read_table(data_directory / "wine_quality" / f"{color}.csv.gz", WINE_FEATURES)
    return np.column_stack(list(table.values()))


def load_bike(data_directory: Path) -> tuple[Array, Array]:
    """Return 35 features of each hour, with hour and weather one-hot encoded, and its season."""
    path = data_directory / "bike_sharing" / "hour.csv.gz"
    table = read_table(path, ("season", *BIKE_FEATURES))
    season = table.pop("season")
    if invalid_seasons := set(season.tolist()) - {1, 2, 3, 4}:
        raise InputError(f"{path}: season must be 1, 2, 3 or 4, not {min(invalid_seasons):g}")
    columns = [
        column[:, None] == np.unique(column) if name in ("hr", "weathersit") else column
        for name, column in table.items()
    ]
    return np.column_stack(columns), season


def load_airfoil(data_directory: Path) -> tuple[Array, Array]:
    """Return the 5 features of each wind-tunnel run, and its chord length."""
    table = read_table(data_directory / "airfoil" / "airfoil.csv.gz", AIRFOIL_FEATURES)
    return np.column_stack(list(table.values())), table["chord_length_m"]


def load_column(data_directory: Path, table: str, name: str) -> Array:
    """Return the column `name` of `table`, a relative path such as "wine_quality/red"."""
    return read_table(data_directory / f"{table}.csv.gz", [name])[name]


def load_review_embeddings(data_directory: Path) -> dict[str, Array]:
    """Return each product category's sentence embeddings, one row per review."""
    arrays = read_arrays(data_directory / "sentiment_embeddings" / "minilm.npz")
    return {domain: array.astype(np.float64) for domain, array in arrays.items()}


def load_office_caltech(data_directory: Path, domain: str) -> Array:
    """Return each image's visual-word frequencies."""
    path = data_directory / "office_caltech_surf" / f"{domain}.npz"
    counts = read_arrays(path, ["X"])["X"].astype(np.float64)
    return counts / counts.sum(axis=1, keepdims=True)


def load_office_caltech_classes(data_directory: Path, domain: str) -> NDArray[np.int64]:
    """Return the class of object in each image."""
    path = data_directory / "office_caltech_surf" / f"{domain}.npz"
    return read_arrays(path, ["y"])["y"].astype(np.int64).ravel()  # MATLAB stores a column.


def load_reviews(data_directory: Path) -> list[list[Review]]:
    """Return the reviews of each of `REVIEW_DOMAINS`.

    The data are the Multi-Domain Sentiment Dataset of Blitzer, Dredze and Pereira, "Biographies,
    Bollywood, Boom-boxes and Blenders: Domain Adaptation for Sentiment Classification" (2007).
    `data_directory` holds the original download or JSON Lines files, or is their parent directory.
    """
    return [
        [
            review
            for path in _find_review_files(data_directory, domain)
            for review in read_review_file(path)
        ]
        for domain in REVIEW_DOMAINS
    ]


def load_review_texts(data_directory: Path, domain: str) -> list[str]:
    """Return the texts of one domain's reviews. JSON Lines files may omit the ratings."""
    return [
        review.text
        for path in _find_review_files(data_directory, domain)
        for review in read_review_file(path, with_ratings=False)
    ]


def read_review_file(path: Path, *, with_ratings: bool = True) -> list[Review]:
    """Read the reviews of one ``.review``, ``.jsonl`` or ``.jsonl.gz`` file."""
    if path.suffix.lower() == ".review":
        return _read_review_blocks(path)
    return _read_review_lines(path, ("text", "rating") if with_ratings else ("text",))


def read_text(path: Path) -> str:
    """Read a UTF-8 file, gzipped if its suffix is ``.gz``, and normalize its line endings."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            text = file.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a complete gzip file: {error}") from error
    if "\0" in text:
        raise InputError(f"{path} contains NUL bytes, as UTF-16 text does: save it as UTF-8")
    return text


def read_table(
    path: Path, columns: Sequence[str] | None = None, *, drop: Sequence[str] = ()
) -> dict[str, NDArray[np.float64]]:
    """Read `columns` of a CSV file as numbers. The default is all but `drop`, in file order.

    Names are converted to lowercase, with underscores for spaces. Empty rows and unnamed empty
    columns, which spreadsheets export, are skipped.
    """
    import pandas as pd  # The commands that read no data must run without pandas.

    text = read_text(path).lstrip("\n")
    try:
        # With header=None, pandas neither renames duplicates nor takes an extra field as an index.
        cells = pd.read_csv(
            io.StringIO(text),
            sep=max(",;\t|", key=text.partition("\n")[0].count),
            engine="python",
            header=None,
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV table with its header first: {error}") from error
    cells = cells.fillna("").map(str.strip)
    cells = cells.loc[cells.ne("").any(axis=1), cells.ne("").any(axis=0)]
    if len(cells) < 2:
        raise InputError(f"{path} has no data rows")
    header, rows = cells.iloc[0].str.lower().str.replace(" ", "_").tolist(), cells.iloc[1:]
    if columns is None:
        columns = [name for name in header if name not in drop]
    for name in (*drop, *columns):
        if not name:
            raise InputError(f"{path} has a column with no name in its header {header}")
        if header.count(name) != 1:
            raise InputError(f"{path} must have exactly one column {name!r}, but has {header}")

    table = {}
    for name in columns:
        column = rows.iloc[:, header.index(name)]
        invalid = column[~np.isfinite(pd.to_numeric(column, errors="coerce"))]
        if len(invalid):
            raise InputError(
                f"{path}, data row {invalid.index[0] - cells.index[0]}: {name} must be "
                "a finite number such as 1234.5, with no decimal comma or thousands separator, "
                f"not {invalid.iloc[0]!r}"
            )
        table[name] = column.to_numpy(np.float64)  # to_numeric is not correctly rounded.
    return table


def read_arrays(path: Path, names: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Read the arrays `names` of an ``.npz`` file. The default is all, sorted by name."""
    try:
        with np.lib.npyio.NpzFile(path) as arrays:
            return {name: arrays[name] for name in names or sorted(arrays)}
    except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not the expected .npz file: {error}") from error


def _find_review_files(data_directory: Path, domain: str) -> list[Path]:
    """Return the files that contain one domain's reviews, in either layout."""
    for subdirectory in (".", "sentiment", "sorted_data_acl"):
        directory = data_directory / subdirectory
        for path in (directory / f"{domain}.jsonl.gz", directory / f"{domain}.jsonl"):
            if path.is_file():
                return [path]
        for path in (directory / domain, directory / f"{domain}_&_housewares"):
            if path.is_dir():
                return [path / "negative.review", path / "positive.review"]
    raise InputError(
        f"{data_directory} contains neither {domain}.jsonl.gz nor a directory of {domain} reviews. "
        f"Unpack {_REVIEW_URL}, and pass its sorted_data_acl directory"
    )


def _read_review_lines(path: Path, fields: Sequence[str]) -> list[Review]:
    """Read `fields`, a prefix of the fields of `Review`, from each line of a JSON Lines file."""
    reviews = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{location} is not one JSON value: {error.msg}") from error
        if not isinstance(record, dict) or any(field not in record for field in fields):
            keys = " and ".join(map(json.dumps, fields))
            raise InputError(f"{location} is not an object with {keys}")
        reviews.append(
            Review(*(_FIELD_PARSERS[field](record[field], location) for field in fields))
        )
    if not reviews:
        raise InputError(f"{path} has no reviews")
    return reviews


def _read_review_blocks(path: Path) -> list[Review]:
    """Read the download's format. Its text has bare ``&`` and ``<``, so it is not XML or HTML."""
    blocks = read_text(path).split("<review>")[1:]
    if not blocks:
        raise InputError(
            f"{path} has no <review> element. If it has word counts, not text, use {_REVIEW_URL}"
        )
    reviews = []
    for review_number, block in enumerate(blocks, 1):
        rating, text = (re.search(f"<{tag}>(.*?)</{tag}>", block, re.S) for tag in _REVIEW_TAGS)
        location = f"{path}, review {review_number}"
        if not (rating and text):
            raise InputError(f"{location} lacks a complete <rating> or <review_text>")
        body = _parse_text(_decode_entities(text[1]), location)
        reviews.append(Review(body, _parse_rating(rating[1].strip(), location)))
    return reviews


def _decode_entities(text: str) -> str:
    """Decode complete references only: `html.unescape` alone takes the ``&not`` of ``&notes``."""

    def decode_reference(match: re.Match[str]) -> str:
        return html.unescape(match[0]) if match[1][0] == "#" or match[1] in html5 else match[0]

    return re.sub(r"&(#?\w+;)", decode_reference, text)


def _parse_text(text: Any, location: str) -> str:
    """Validate a review's text, and collapse its whitespace."""
    if not isinstance(text, str):
        raise InputError(f"{location}: the text must be a string, not {text!r}")
    return " ".join(text.split())


def _parse_rating(rating: Any, location: str) -> float:
    """Convert a review's rating, a number or a string, to a float from 1 to 5."""
    if not re.fullmatch(r"[1-4](\.\d+)?|5(\.0+)?", str(rating).strip()):
        raise InputError(f"{location}: the rating must be a number from 1 to 5, not {rating!r}")
    return float(rating)


_FIELD_PARSERS: dict[str, Any] = {"text": _parse_text, "rating": _parse_rating}
