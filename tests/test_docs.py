"""The Python blocks of the README and the manual run, and their links resolve."""

import re

import pytest

from tests.programs import ROOT, python_blocks, run_python

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def collect_examples(page):
    """Group the Python blocks of `page` into programs. A block that imports NumPy starts one.

    Each program runs in its own process, so that a long page stays within the timeout.
    """
    examples = []
    for block in python_blocks(page):
        if not examples or "import numpy as np" in block:
            examples.append("")
        examples[-1] += block
    return examples


def collect_anchors(page):
    """Return the anchors that a code host generates for the headings of `page`."""
    text = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.+)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_readme_starts_with_minimize_discrepancy_example():
    assert "minimize_discrepancy" in python_blocks(README)[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text(encoding="utf-8"))
    for path, anchor in links:
        linked_file = page.parent / path if path else page
        assert linked_file.exists(), path
        assert not anchor or anchor in collect_anchors(linked_file), f"{path}#{anchor}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(collect_examples(page), start=1)
    ],
)
def test_example_runs(code, tmp_path):
    assert run_python(code + "print('last block done')\n", tmp_path).endswith("last block done\n")


@pytest.mark.slow
def test_demo_lowers_discrepancy_and_certifies_gap(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    output = run_python((ROOT / "scripts" / "demo.py").read_text(encoding="utf-8"), tmp_path)

    def parse_values(label):
        return [float(number) for number in re.findall(rf"^  {label} +(\S+)", output, re.M)]

    assert output.count(": CONVERGED") == len(parse_values("time")) == 2
    labels = ["discrepancy before", "discrepancy after", "certified gap", "effective size"]
    rows = list(zip(*map(parse_values, labels), strict=True))
    assert len(rows) == 2
    for before, after, gap, effective_size in rows:
        assert after < before
        assert gap <= 1e-3 * before
        assert effective_size > 1
