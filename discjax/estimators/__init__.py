"""scikit-learn estimators that adapt to a target domain. They require the extra ``sklearn``."""

from discjax.estimators.multi_source import MultiSourceClassifier, MultiSourceRegressor
from discjax.estimators.reweighted import ReweightedClassifier, ReweightedRegressor
from discjax.estimators.weight_selection import OverlapWarning
from discjax.pickle_compat import register_attribute_migrations

register_attribute_migrations(in_estimators=True)

__all__ = [
    "MultiSourceClassifier",
    "MultiSourceRegressor",
    "OverlapWarning",
    "ReweightedClassifier",
    "ReweightedRegressor",
]
