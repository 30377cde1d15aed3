"""Pickles that an earlier release wrote load with the same fields and predictions."""

import gzip
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge

import discjax as dj
from discjax import estimators, pickle_compat
from tests.stored.objects import compute_outputs


def read_fixture(name):
    return pickle.loads(gzip.decompress(Path(__file__).with_name(name).read_bytes()))


# Commit 5707e51 wrote both files.
FORMAT_1 = read_fixture("format-1.pickle.gz") | read_fixture("format-1-options.pickle.gz")
CONSTRUCTORS = {
    "accelerated_gradient": dj.solvers.AcceleratedGradient,
    "dual_gradient": dj.solvers.DualGradient,
    "frobenius": dj.solvers.Frobenius,
    "interior_point": dj.solvers.InteriorPoint,
    "nesterov": lambda: dj.solvers.Nesterov(epsilon=0.1),
    "linear_kernel": dj.kernels.Linear,
    "polynomial_kernel": lambda: dj.kernels.Polynomial(degree=2),
    "unfitted_reweighted": lambda: estimators.ReweightedClassifier(
        kernel=dj.kernels.Laplacian(2.0)
    ),
    "unfitted_multi_source": lambda: estimators.MultiSourceRegressor(Ridge(), temperature=2.0),
}


class CurrentPathUnpickler(pickle.Unpickler):
    """Fails on a module path that only the migration provides."""

    def find_class(self, module, name):
        assert module.removeprefix("discjax.") not in pickle_compat._MOVED_CLASSES
        return super().find_class(module, name)


@pytest.mark.parametrize("name", [name for name in FORMAT_1 if name not in CONSTRUCTORS])
def test_outputs_are_unchanged_after_loading_and_pickling_again(name):
    payload, rows, expected = FORMAT_1[name]
    loaded = pickle.loads(payload)
    reloaded = CurrentPathUnpickler(io.BytesIO(pickle.dumps(loaded))).load()
    assert expected
    for actual in (compute_outputs(loaded, rows), compute_outputs(reloaded, rows)):
        for field in expected:
            np.testing.assert_allclose(
                actual[field], expected[field], rtol=1e-4, atol=1e-5, err_msg=field
            )


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_loaded_parameters_equal_those_of_new_object(name):
    actual, expected = pickle.loads(FORMAT_1[name][0]), CONSTRUCTORS[name]()
    assert type(actual) is type(expected)
    assert repr(actual) == repr(expected)


@pytest.mark.parametrize("name", ["unfitted_multi_source", "multi_source_pipeline"])
def test_loaded_estimator_can_be_cloned_and_fitted(name):
    payload, rows, _ = FORMAT_1[name]
    model = clone(pickle.loads(payload)).fit(rows, rows[:, 0], domains=np.zeros(len(rows)))
    assert model.score(rows, rows[:, 0]) > 0.9


def test_subclass_receives_added_attributes():
    class Subclass(estimators.ReweightedRegressor):
        pass

    model = Subclass.__new__(Subclass)
    model.__setstate__({key: x for key, x in vars(Subclass()).items() if key != "scoring"})
    assert model.get_params() == Subclass().get_params()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reweighted_regressor", "multi_regressor"])
def test_estimator_loads_in_process_that_has_not_imported_discjax(name):
    program = """
import pickle, sys
import numpy as np
payload, rows, expected = pickle.load(sys.stdin.buffer)
assert "discjax" not in sys.modules
np.testing.assert_allclose(pickle.loads(payload).predict(rows), expected["predict"], atol=1e-5)
"""
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(FORMAT_1[name]), check=True)


@pytest.mark.slow
def test_migrations_do_not_import_scikit_learn():
    program = "import sys, discjax; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
