"""Input that exceeds the memory raises at once, and a TPU gets only supported operations."""

import re
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax import export

import discjax as dj
from discjax.core import validation
from discjax.core.linalg import floor_to_power_of_two, get_eigh_tolerance
from discjax.single_source.moment_operator import MomentOperator

ROWS = np.zeros((500_000, 1), np.float32)
OPTIONS = {"kernel": dj.kernels.Gaussian(), "rank": 10**9}


@pytest.mark.parametrize(
    "call",
    [
        lambda: dj.minimize_discrepancy(ROWS, ROWS, **OPTIONS),
        lambda: dj.kernels.features(source=ROWS, target=ROWS, **OPTIONS),
        lambda: dj.fit_kernel_ridge(ROWS, ROWS, **OPTIONS),
    ],
    ids=["minimize_discrepancy", "features", "fit_kernel_ridge"],
)
def test_huge_rank_raises_with_a_rank_to_try(call):
    with pytest.raises(ValueError, match=r"rank=\d+ on \d+ rows needs about .* try rank=\d+"):
        call()


def test_memory_check_reads_the_device_that_holds_the_data(monkeypatch):
    def make_device(byte_count):
        return SimpleNamespace(memory_stats=lambda: {"bytes_limit": byte_count})

    assert validation.get_memory_limit(make_device(9), make_device(7)) == 7
    device = jax.local_devices()[-1]
    monkeypatch.setattr(
        validation, "get_memory_limit", lambda *held: 10**8 if held == (device,) else 10**12
    )
    validation.check_factorization_fits(10_000, ROWS, matrix_count=1)
    with pytest.raises(ValueError, match=r"the device has 0\.1 GB"):
        validation.check_factorization_fits(10_000, jax.device_put(ROWS, device), matrix_count=1)


def test_tpu_program_has_no_float64_bit_cast_and_the_jacobi_tolerance():
    def use_bit_operations(x):
        return (
            floor_to_power_of_two(x),
            MomentOperator(x, x[:, 0]).compute_hashes(),
            get_eigh_tolerance(x.dtype),
        )

    with jax.enable_x64(True):
        module = export.export(jax.jit(use_bit_operations), platforms=["tpu"])(
            np.ones((2, 3))
        ).mlir_module()
    casts = re.findall(r"stablehlo\.bitcast_convert.*?: (\(.*?\) -> \S+)", module)
    assert casts
    assert not any("64" in cast for cast in casts)
    assert re.search(r"9\.9+\d*E-7|1\.0+e-06", module)


@pytest.mark.parametrize(
    "call",
    [
        lambda kernel: dj.minimize_discrepancy(ROWS, ROWS, kernel=kernel),
        lambda kernel: dj.discrepancy(ROWS, ROWS, kernel=kernel),
        lambda kernel: dj.kernels.features(kernel, ROWS, ROWS),
        lambda kernel: kernel.gram(ROWS, ROWS),
    ],
    ids=["minimize_discrepancy", "discrepancy", "features", "gram"],
)
def test_exact_kernel_on_too_many_rows_raises(call):
    with pytest.raises(ValueError, match=r"GB, .* rank"):
        call(dj.kernels.Gaussian(1.0))
