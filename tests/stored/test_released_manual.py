"""The Python blocks of the README and the manual of release 0.1.0 still run.

``manual-0.1.0/`` has one file for each page. Never edit those files. No upgrade step in
CHANGELOG.md affects them, so they run unchanged. If a later step does, apply it here as an
explicit substitution.
"""

from pathlib import Path

import pytest

from tests.programs import run_python

PAGE_FILES = sorted((Path(__file__).parent / "manual-0.1.0").glob("*.txt"))


def test_every_released_page_with_code_is_stored():
    assert len(PAGE_FILES) == 15


@pytest.mark.slow
@pytest.mark.parametrize("page_file", PAGE_FILES, ids=lambda page_file: page_file.stem)
def test_released_examples_run_unchanged(page_file, tmp_path):
    code = page_file.read_text(encoding="utf-8") + "print('last block done')\n"
    assert run_python(code, tmp_path).endswith("last block done\n")
