"""Reweight a biased sample of scikit-learn's diabetes data so that it resembles the rest."""

import time

import jax
import numpy as np
from sklearn.datasets import load_diabetes

import discjax as dj

SETTINGS = {
    "No constraint": {},
    "Effective size at least half the source": {"min_effective_fraction": 0.5},
}


def load_biased_split():
    """Return (source, target), where patients of high body mass index tend to be in the target."""
    data = load_diabetes()
    features = (data.data - data.data.mean(axis=0)) / data.data.std(axis=0)
    body_mass = features[:, data.feature_names.index("bmi")]
    is_target = np.random.default_rng(0).logistic(size=len(features)) < 1.5 * body_mass
    # With a constant column, matching second moments also matches the means.
    rows = np.column_stack([features, np.ones(len(features))]).astype(np.float32)
    return rows[~is_target], rows[is_target]


def time_solve(source, target, options):
    """Return the result of one solve, and its duration in seconds."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(dj.minimize_discrepancy(source, target, **options))
    return result, time.perf_counter() - start_time


def main():
    """Solve with each setting, and print the certificate and the times."""
    source, target = load_biased_split()
    print(
        f"Diabetes data, split with a bias on body mass index: {len(source)} source rows, "
        f"{len(target)} target rows, {source.shape[1]} columns."
    )
    print(f"JAX {jax.__version__}, float32, on {jax.devices()[0].device_kind}.")
    for title, options in SETTINGS.items():
        _, cold_seconds = time_solve(source, target, options)
        result, warm_seconds = time_solve(source, target, options)
        print(f"\n{title}: {dj.Status(int(result.status)).name}")
        print(f"  discrepancy before  {float(result.initial_value):.5f}")
        print(f"  discrepancy after   {float(result.value):.5f}")
        print(f"  lower bound         {float(result.lower_bound):.5f} (no weights do better)")
        print(f"  certified gap       {float(result.gap):.1e}")
        print(f"  effective size      {float(result.effective_size):.1f} of {len(source)}")
        print(f"  time                {warm_seconds:.4f} s ({cold_seconds:.1f} s with compilation)")


if __name__ == "__main__":
    main()
