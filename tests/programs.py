"""Run whole programs in a fresh interpreter, with JAX's default settings."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python_blocks(page):
    """The fenced Python blocks of a Markdown file."""
    pattern = r"^( *)```python[^\n]*\n(.*?)^\1```"
    text = page.read_text(encoding="utf-8")
    return [textwrap.dedent(code) for _, code in re.findall(pattern, text, re.M | re.S)]


def run(*command, cwd, environment=None):
    """Return the output of a command that must succeed."""
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | (environment or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(code, directory, *, package_root=ROOT):
    """Run `code` as a script in `directory`, importing discjax from `package_root`."""
    script = directory / "program.py"
    script.write_text(code, encoding="utf-8")
    environment = {"PYTHONPATH": str(package_root), "MPLBACKEND": "agg"}
    return run(sys.executable, script, cwd=directory, environment=environment)
