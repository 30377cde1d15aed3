"""Reading data files as Windows, editors and spreadsheets save them."""

import argparse
import gzip
import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.commands import discrepancy
from benchmarks.harness.process import CHECKOUT
from benchmarks.problems import datasets, domains
from benchmarks.problems.datasets import InputError, read_arrays, read_table

WINE_HEADER = (
    "fixed acidity,volatile acidity,citric acid,residual sugar,chlorides,free sulfur dioxide,"
    "total sulfur dioxide,density,pH,sulphates,alcohol,quality"
)
AIRFOIL_HEADER = (
    "frequency_hz,angle_of_attack_deg,chord_length_m,velocity_m_s,displacement_thickness_m,"
    "sound_pressure_db"
)
BIKE_CSV = """\
instant,dteday,season,yr,mnth,hr,holiday,weekday,workingday,weathersit,temp,atemp,hum,windspeed,casual,cnt
1,1/1/11,1,0,1,0,0,6,0,1,0.2,0.3,0.8,0.0,3,16
2,7/1/11,3,0,7,5,1,2,1,1,0.7,0.6,0.5,0.1,8,40
"""


def write_gzip(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(text.encode(encoding)))
    return path


def format_csv(header, values):
    return "\n".join([header, *(",".join(map(repr, row)) for row in values.tolist())]) + "\n"


def map_rows(transform):
    return lambda text: "".join(
        ",".join(transform(line.split(","))) + "\n" for line in text.splitlines()
    )


TEXT_VARIANTS = {
    "unchanged": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n") + " \n",
    "Notepad": lambda text: "\ufeff" + (text + "\n").replace("\n", "\r\n"),
}
CSV_VARIANTS = TEXT_VARIANTS | {
    "quoted": map_rows(lambda cells: [f'"{cell}"' for cell in cells]),
    "padded": lambda text: text.replace(",", " , "),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "uppercase": str.upper,
    "empty row": lambda text: text + "," * text.split("\n")[0].count(",") + "\n",
    "reversed columns": map_rows(reversed),
    "extra text column": map_rows(lambda cells: [*cells, '"tips, &notes"']),
    "quoted with semicolons": lambda text: (
        '"' + text.replace(",", '";"').replace("\n", '"\n"')[:-1]
    ),
    "empty columns": map_rows(lambda cells: ["", *cells, "", ""]),
}


@pytest.mark.parametrize("transform", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_give_exact_values(tmp_path, transform):
    values = np.random.default_rng(0).normal(size=(4, 12))
    write_gzip(tmp_path / "wine_quality/red.csv.gz", transform(format_csv(WINE_HEADER, values)))
    np.testing.assert_array_equal(datasets.load_wine(tmp_path, "red"), values[:, :11])
    quality = datasets.load_column(tmp_path, "wine_quality/red", "quality")
    np.testing.assert_array_equal(quality, values[:, 11])


def test_columns_are_selected_by_name(tmp_path):
    reverse_columns = map_rows(reversed)
    write_gzip(tmp_path / "bike_sharing/hour.csv.gz", reverse_columns(BIKE_CSV))
    features, seasons = datasets.load_bike(tmp_path)
    assert features.tolist() == [
        [1, 0, 0, 6, 0, 1, 0.2, 0.3, 0.8, 0.0],
        [0, 1, 1, 2, 1, 1, 0.7, 0.6, 0.5, 0.1],
    ]
    assert seasons.tolist() == [1, 3]

    text = format_csv(AIRFOIL_HEADER + ",id", np.arange(14).reshape(2, 7))
    write_gzip(tmp_path / "airfoil/airfoil.csv.gz", reverse_columns(text))
    table = domains.load_airfoil_table(tmp_path)
    assert table.x.tolist() == [[-1] * 5, [1] * 5]
    assert (table.y.tolist(), table.domains.tolist()) == ([5, 12], ["3.0", "10.0"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a CSV table"),
        ("x,y\n", "no data rows"),
        ("x,z\n1,2\n", r"one column 'y', but has \['x', 'z'\]"),
        ("x,x,y\n1,2,3\n", "exactly one column 'x'"),
        (",x,y\n0,1,2\n", "a column with no name"),
        ("x,y\n1,5,2\n", "Expected 2 fields in line 2, saw 3"),
        ("x,y\n1,2\n,3\n", "data row 2: x must be a finite number .* not ''"),
        ("y,x\n1,2\n3\n", "data row 2: x must be a finite number .* not ''"),
        ("x,y\nNaN,2\n", "not 'NaN'"),
        ("x;y\n1,5;2\n", "data row 1: x .* no decimal comma .* not '1,5'"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"table\.csv\.gz.*{cause}"):
        read_table(write_gzip(tmp_path / "table.csv.gz", text), drop=["y"])


def test_table_with_one_column(tmp_path):
    table = read_table(write_gzip(tmp_path / "table.csv.gz", "value\r\n1.5\r\n2\r\n"))
    assert table["value"].tolist() == [1.5, 2]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_table_in_another_encoding_is_rejected(tmp_path, encoding):
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_table(write_gzip(tmp_path / "table.csv.gz", "x,note\n1,Don\u2019t\n", encoding), ["x"])


def test_bike_totals_row_is_rejected(tmp_path):
    write_gzip(tmp_path / "bike_sharing/hour.csv.gz", BIKE_CSV + ",Total" + ",9" * 14)
    with pytest.raises(InputError, match="season must be 1, 2, 3 or 4, not 9"):
        datasets.load_bike(tmp_path)


@pytest.mark.parametrize("transform", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_json_lines_variants_give_same_reviews(tmp_path, transform):
    for domain in ("books", "dvd", "electronics", "kitchen"):
        texts = [f'"Caf\u00e9" &notes {domain}', f"Caf\u00e9 &amp; {domain}"]
        records = [{"text": texts[0], "rating": 1}, {"text": texts[1], "rating": "5"}]
        lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        write_gzip(tmp_path / f"sentiment/{domain}.jsonl.gz", transform(lines))
        assert datasets.load_review_texts(tmp_path, domain) == texts
    assert domains.load_sentiment_table(tmp_path).y.tolist() == [1, 5] * 4


def test_review_texts_need_no_rating(tmp_path):
    write_gzip(tmp_path / "sentiment/dvd.jsonl.gz", '{"text": "Fine"}')
    assert datasets.load_review_texts(tmp_path, "dvd") == ["Fine"]


def test_npz_class_column_and_errors(tmp_path):
    path = tmp_path / "office_caltech_surf/dslr.npz"
    path.parent.mkdir()
    np.savez(path, fts=np.ones((2, 3)), y=np.uint8([[1], [2]]))
    assert datasets.load_office_caltech_classes(tmp_path, "dslr").tolist() == [1, 2]
    with pytest.raises(InputError, match=r"dslr\.npz.*X is not a file"):
        datasets.load_office_caltech(tmp_path, "dslr")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"dslr\.npz.*not a zip file"):
        read_arrays(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stored_results_are_read_in_unicode_encodings(tmp_path, encoding):
    results = {"time_limit": 60, "environment": {"processor": "Xeon\u00ae", "cores": 2}}
    options = argparse.Namespace(reuse_peers=tmp_path / "peers.json", output=None)
    text = json.dumps(results | {"cases": {"wine": {}}}, indent=1, ensure_ascii=False)
    options.reuse_peers.write_text(text + "\n\n", encoding=encoding, newline="\r\n")
    assert discrepancy.load_stored_cases(options, results) == {"wine": {}}
    options.reuse_peers.write_text('{"race": []}', encoding=encoding)
    with pytest.raises(InputError, match=r"peers\.json is not the output of"):
        discrepancy.load_stored_cases(options, results)


def test_command_exits_with_cause(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.harness.report.describe_environment", dict)
    arguments = ["multi-source", "--data", str(tmp_path), "--tables", "bike"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    with pytest.raises(SystemExit, match=r"No such file.*hour\.csv\.gz"):
        main()
    write_gzip(tmp_path / "bike_sharing/hour.csv.gz", BIKE_CSV, encoding="utf-16")
    with pytest.raises(SystemExit, match=r"hour\.csv\.gz is not UTF-8"):
        main()


def test_command_line_imports_with_only_numpy_and_scipy():
    blocked = ["jax", "discjax", "optax", "pandas", "sklearn", "scs", "cvxopt", "clarabel", "adapt"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked})); import benchmarks.__main__"
    )
    subprocess.run([sys.executable, "-c", program], cwd=CHECKOUT, check=True)
