"""The solvers that `minimize_discrepancy` accepts as `solver`."""

from discjax.single_source.solvers.first_order import AcceleratedGradient, DualGradient, Frobenius
from discjax.single_source.solvers.interior_point import InteriorPoint
from discjax.single_source.solvers.lbfgs import LowRankLBFGS
from discjax.single_source.solvers.nesterov import Nesterov

__all__ = [
    "AcceleratedGradient",
    "DualGradient",
    "Frobenius",
    "InteriorPoint",
    "LowRankLBFGS",
    "Nesterov",
]
