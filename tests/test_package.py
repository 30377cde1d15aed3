"""The metadata, what importing does, and installing from a wheel or from git."""

import re
import shutil
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.programs import ROOT, python_blocks, run, run_python

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

PIP = (sys.executable, "-m", "pip")
# Build with the hatchling, and run with the JAX, that are already installed.
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")

IMPORT_PROGRAM = """
import os, sys
import jax

config, environment = dict(jax.config.values), dict(os.environ)
import discjax

print([name for name in config if jax.config.values[name] != config[name]])
print(sorted(set(os.environ.items()) ^ set(environment.items())))
print([name for name in ["sklearn", "matplotlib"] if name in sys.modules])
jax.config.update("jax_num_cpu_devices", 3)  # Raises once any device has been used.
print(len(jax.devices("cpu")))
"""


@pytest.mark.parametrize("name", ["jax", "jaxlib"])
def test_releases_that_deadlock_are_excluded(name):
    (specifier,) = [
        r.specifier for r in map(Requirement, PROJECT["dependencies"]) if r.name == name
    ]
    assert list(specifier.filter(["0.10.0", "0.10.1", "0.10.2", "0.11.0"])) == []
    assert "0.11.1" in specifier
    assert "0.12.2" in specifier


def test_citation_names_this_version():
    assert f"\nversion: {PROJECT['version']}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_import_touches_no_setting_device_or_optional_package(tmp_path):
    assert run_python(IMPORT_PROGRAM, tmp_path).splitlines() == ["[]", "[]", "[]", "3"]


def test_source_uses_no_private_part_of_jax():
    private = re.compile(r"\bjax(\.| import )(_src|core|interpreters)\b")
    files = sorted(ROOT.glob("discjax/**/*.py"))
    assert files
    assert [path for path in files if private.search(path.read_text(encoding="utf-8"))] == []


def install_and_run_readme(requirement, directory):
    """Return the path that discjax was imported from, after running the README's first example."""
    site = directory / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, requirement, cwd=directory)
    example = python_blocks(ROOT / "README.md")[0]
    code = f"{example}\nimport discjax\nprint(discjax.__file__)"
    return run_python(code, directory, package_root=site).splitlines()[-1]


@pytest.mark.slow
def test_wheel_runs_the_readme_example(tmp_path):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("discjax-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    metadata = f"discjax-{PROJECT['version']}.dist-info"
    assert {name.split("/")[0] for name in names} == {"discjax", metadata}
    assert {"discjax/py.typed", f"{metadata}/licenses/LICENSE"} <= set(names)
    assert install_and_run_readme(wheel, tmp_path).startswith(str(tmp_path / "site"))


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_install_from_git_runs_the_readme_example(tmp_path):
    # A repository made from the working tree, so that uncommitted changes are tested too.
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "discjax", repository / "discjax")
    for name in ["pyproject.toml", "README.md", "LICENSE", ".gitignore"]:
        shutil.copy(ROOT / name, repository)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run("git", "init", cwd=repository)
    run("git", "add", ".", cwd=repository)
    run("git", *author, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=repository)
    imported = install_and_run_readme(f"git+{repository.as_uri()}", tmp_path)
    assert imported.startswith(str(tmp_path / "site"))
