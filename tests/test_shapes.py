"""The check of the shape annotations, which runs around every test."""

import jax.numpy as jnp

from discjax.core.linalg import matvec
from tests import shapes


def test_argument_of_the_wrong_rank_is_detected():
    matvec(jnp.ones((2, 2)), jnp.ones(2))
    assert shapes.violations == set()
    matvec(jnp.ones((2, 2, 2)), jnp.ones((2, 2)))
    labels = {message.partition(" is ")[0] for message in shapes.violations}
    shapes.violations.clear()
    assert labels == {"matvec: matrix", "matvec: vector", "matvec: result"}
