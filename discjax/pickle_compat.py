"""Migration of the pickles that earlier releases wrote.

A pickle stores each class's module path and name, and each object's attribute names. The tables
map those that have changed. Named tuples are stored by position, so their field order is fixed.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from discjax.core.frames import ColumnNames

# Removed module: {stored class name: current class}. Paths are relative to the package. A removed
# package needs an entry too, since `pickle` imports the parents of a module.
_MOVED_CLASSES = {
    "bounds.order": {"TightestOrder": "bounds.transfer.TightestOrder"},
    "core.driver": {"History": "core.solver_loop.History"},
    "estimators.multi_source.base": {"BaseMultiSource": "estimators.multi_source.BaseMultiSource"},
    "estimators.multi_source.classifier": {
        "MultiSourceClassifier": "estimators.multi_source.MultiSourceClassifier"
    },
    "estimators.multi_source.densities": {
        "Calibration": "estimators.domain_classifier.Calibration",
        "Densities": "estimators.domain_classifier.DomainDensities",
    },
    "estimators.multi_source.domain_classifier": {
        "LogisticDomainClassifier": "estimators.domain_classifier.LogisticDomainClassifier"
    },
    "estimators.multi_source.regressor": {
        "MultiSourceRegressor": "estimators.multi_source.MultiSourceRegressor"
    },
    "estimators.multi_source.rule": {
        "DomainScores": "estimators.mixture_selection.DomainScores",
        "Rule": "estimators.mixture_selection.CombiningRule",
    },
    "estimators.multi_source.selection": {
        "Candidate": "estimators.mixture_selection.MixtureCandidate"
    },
    "estimators.multi_source.summary": {"Text": "estimators.summary.SummaryText"},
    "estimators.multi_source.target": {"TargetFit": "estimators.mixture_selection.TargetFit"},
    "estimators.multi_source.view": {"View": "estimators.domain_classifier.DensityPreprocessor"},
    "estimators.reweighting": {},
    "estimators.reweighting.diagnosis": {
        "OverlapWarning": "estimators.weight_selection.OverlapWarning"
    },
    "estimators.reweighting.estimators": {
        "ReweightedClassifier": "estimators.reweighted.ReweightedClassifier",
        "ReweightedRegressor": "estimators.reweighted.ReweightedRegressor",
        "_Reweighted": "estimators.reweighted.BaseReweighted",
    },
    "estimators.reweighting.summary": {
        "Candidate": "estimators.summary.Candidate",
        "Summary": "estimators.summary.Summary",
    },
    "multi_source.mixture.solve": {"MixtureResult": "multi_source.mixture.MixtureResult"},
    "multi_source.robust.fit": {"RobustMixtureResult": "multi_source.robust.RobustMixtureResult"},
    "single_source.result": {"DiscrepancyResult": "single_source.problem.DiscrepancyResult"},
    "single_source.solvers.accelerated": {
        "AcceleratedGradient": "single_source.solvers.first_order.AcceleratedGradient"
    },
    "single_source.solvers.dual": {
        "DualGradient": "single_source.solvers.first_order.DualGradient"
    },
    "single_source.solvers.frobenius": {"Frobenius": "single_source.solvers.first_order.Frobenius"},
}

# Current class: {stored attribute: current attribute}.
_RENAMED_ATTRIBUTES = {
    "core.sparse.SparseRows": {"width": "column_count", "longest": "max_row_length"},
    "estimators.domain_classifier.LogisticDomainClassifier": {
        "fences_": "clip_bounds_",
        "full_": "dense_mask_",
    },
}

# Current class: {attribute that stored objects lack: its value}. In a named tuple, these are the
# last fields.
_ADDED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "estimators.mixture_selection.CombiningRule": {
        "loss_name": "squared error",
        "scoring_name": "",
    },
    "estimators.multi_source.BaseMultiSource": {"scoring": None, "_column_names": ColumnNames()},
    "estimators.reweighted.BaseReweighted": {
        "scoring": None,
        "_column_names": ColumnNames(),
        "_categorical_columns": None,
    },
    "estimators.summary.Summary": {"scoring": ""},
}


def register_migrations() -> None:
    """Make `pickle` find the moved classes, and migrate attributes outside `discjax.estimators`."""
    for path, classes in _MOVED_CLASSES.items():
        name = f"discjax.{path}"
        module = sys.modules[name] = ModuleType(name)
        vars(module)["__getattr__"] = partial(_find_moved_class, classes)
    register_attribute_migrations(in_estimators=False)


def register_attribute_migrations(*, in_estimators: bool) -> None:
    """Make classes, and their subclasses, accept the attributes that earlier releases stored.

    `discjax.estimators` registers its own classes, since importing them imports scikit-learn.
    """
    for path in _RENAMED_ATTRIBUTES | _ADDED_ATTRIBUTES:
        if path.startswith("estimators.") == in_estimators:
            renames, defaults = _RENAMED_ATTRIBUTES.get(path, {}), _ADDED_ATTRIBUTES.get(path, {})
            _install_migration(_import_class(path), renames, defaults)


def _install_migration(cls: Any, renames: dict[str, str], defaults: dict[str, Any]) -> None:
    def restore_state(self: Any, state: dict[str, Any]) -> None:
        migrated = {renames.get(key, key): _extend_tuple(value) for key, value in state.items()}
        vars(self).update(defaults | migrated)

    if issubclass(cls, tuple):
        cls.__new__.__defaults__ = tuple(defaults.values())
    else:
        cls.__setstate__ = restore_state


def _extend_tuple(value: Any) -> Any:
    """Append a named tuple's new fields, which protocols 0 and 1 omit by bypassing ``__new__``."""
    is_short = isinstance(value, tuple) and len(value) < len(getattr(value, "_fields", ()))
    return type(value)(*value) if is_short else value


def _find_moved_class(classes: dict[str, str], name: str) -> type:
    if name not in classes:
        raise AttributeError(f"no stored class is named {name!r}")
    return _import_class(classes[name])


def _import_class(path: str) -> type:
    module_path, _, name = path.rpartition(".")
    return getattr(import_module(f"discjax.{module_path}"), name)
