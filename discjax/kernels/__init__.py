"""Kernel classes, and features whose inner products are a kernel's values."""

from discjax.kernels.embedding import features, features_from_gram
from discjax.kernels.functions import Gaussian, Kernel, Laplacian, Linear, Polynomial

__all__ = [
    "Gaussian",
    "Kernel",
    "Laplacian",
    "Linear",
    "Polynomial",
    "features",
    "features_from_gram",
]
