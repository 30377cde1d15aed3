# Shared setup for the scripts and .ci/run, which source this file.
# Virtual environments live under .venvs/; delete that directory to recreate them.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
DEFAULT_ENV="$ROOT/.venvs/default"

# find_python VERSION...: print an interpreter for the first of these versions that is installed.
# It tries PATH, then the versions that pyenv has installed.
find_python() {
    local version candidate
    for version in "$@"; do
        for candidate in "python$version" python3 python \
            "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
            if [[ $("$candidate" --version 2>/dev/null) == "Python $version."* ]]; then
                "$candidate" -c "import sys; print(sys.executable)"
                return
            fi
        done
    done
    echo "No interpreter was found for Python $*: put one on PATH, or set PYTHON to it." >&2
    return 1
}

# prepare_env DIR EXTRA [REQUIREMENT...]: make DIR a virtual environment that holds this checkout
# (editable), one of its extras and any further requirements. Its interpreter is $PYTHON, or the
# version in .python-version, or the newest supported one.
# Nothing is installed again until pyproject.toml or the request changes.
prepare_env() {
    local env=$1 extra=$2 python requested
    shift 2
    local stamp="$env/installed-$extra"
    if ! "$env/bin/python" -c "import pip, sys; sys.exit(sys.version_info < (3, 12))" 2>/dev/null; then
        python="${PYTHON:-$(find_python "$(<"$ROOT/.python-version")" 3.{15,14,13,12})}"
        echo "Creating ${env#"$ROOT"/} with $("$python" --version)" >&2
        "$python" -m venv --clear "$env"
    fi
    requested="$ROOT $* $(cksum <"$ROOT/pyproject.toml")"
    if [[ ! -f $stamp || "$(cat "$stamp")" != "$requested" ]]; then
        echo "Installing discjax[$extra] into ${env#"$ROOT"/}; this takes a minute or two" >&2
        install_packages "$env" --editable "$ROOT[$extra]" "$@"
        echo "$requested" >"$stamp"
    fi
}

# install_packages DIR ARGUMENT...
install_packages() {
    local env=$1
    shift
    "$env/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# get_jax_version DIR
get_jax_version() {
    "$1/bin/python" -c "from importlib.metadata import version; print(version('jax'))"
}

# run_tests DIR [PYTEST ARGUMENT...]: two workers with one BLAS thread each. A file stays on one
# worker, because its tests share compiled programs. A timeout kills its worker, which is not
# restarted: the new one would run the same test again.
run_tests() {
    local env=$1
    shift
    echo "Testing with $("$env/bin/python" --version) and JAX $(get_jax_version "$env")"
    (
        cd "$ROOT"
        export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 MKL_NUM_THREADS=1
        "$env/bin/python" -m pytest --numprocesses 2 --dist loadfile --max-worker-restart 0 "$@"
    )
}
