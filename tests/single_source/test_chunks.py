"""A target reduced in chunks has the moments that NumPy finds in float64."""

import numpy as np
import pytest

import discjax as dj


@pytest.mark.parametrize("offset", [0, 2020])
def test_moments_of_weighted_chunks_match_numpy(offset):
    rng = np.random.default_rng(0)
    rows = (offset + rng.normal(size=(110, 3)) + np.arange(110)[:, None] / 50).astype(np.float32)
    weights = rng.random(110)
    weights[:10] = weights[50:60] = 0
    mean = np.average(rows.astype(float), axis=0, weights=weights)
    covariance = np.cov(rows.T.astype(float), aweights=weights, bias=True)
    rows[:10] = np.nan
    moments = dj.reduce_to_moments(zip(np.split(rows, 11), np.split(weights, 11), strict=True))
    np.testing.assert_allclose(moments.mean, mean, rtol=1e-6)
    np.testing.assert_allclose(moments.covariance, covariance, atol=1e-5)


def test_invalid_chunks_give_nan_or_raise():
    rows = np.ones((10, 3), np.float32)
    assert np.isnan(dj.reduce_to_moments([rows, (rows, -np.ones(10))]).covariance).all()
    assert np.isnan(dj.reduce_to_moments([rows, np.nan * rows]).mean).all()
    with pytest.raises(ValueError, match="chunk 2 has 2 columns"):
        dj.reduce_to_moments([rows, rows[:, :2]])
    with pytest.raises(ValueError, match="chunks is empty"):
        dj.reduce_to_moments([])
