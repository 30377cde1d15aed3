"""Check the package's jaxtyping annotations against the arrays that its functions get and return.

Each array is checked on its own, for its rank and its kind of dtype. Unlike jaxtyping's import
hook, `sys.monitoring` wraps no function, so tracebacks, warnings and pickles are unchanged.
"""

import inspect
import sys
from functools import cache
from types import UnionType
from typing import Any, TypeAliasType, Union, get_args, get_origin, get_type_hints

import jax
import numpy as np
from jaxtyping import AbstractArray

_TOOL_ID = 4
violations = set()


def start_monitoring():
    """Add a message to `violations` for each annotation that a later call contradicts."""
    monitoring, events = sys.monitoring, sys.monitoring.events
    monitoring.use_tool_id(_TOOL_ID, "shapes")
    monitoring.register_callback(_TOOL_ID, events.PY_START, _check_arguments)
    monitoring.register_callback(_TOOL_ID, events.PY_RETURN, _check_result)
    monitoring.set_events(_TOOL_ID, events.PY_START | events.PY_RETURN)


def stop_monitoring():
    sys.monitoring.set_events(_TOOL_ID, 0)


def _check_arguments(code, _offset):
    frame = sys._getframe(1)
    hints = _find_hints(frame.f_globals.get("__name__"), code.co_qualname)
    if not hints:
        return sys.monitoring.DISABLE
    for name, value in frame.f_locals.items():
        _check_value(f"{code.co_qualname}: {name}", value, hints.get(name))


def _check_result(code, _offset, value):
    hints = _find_hints(sys._getframe(1).f_globals.get("__name__"), code.co_qualname)
    if not hints:
        return sys.monitoring.DISABLE
    _check_value(f"{code.co_qualname}: result", value, hints.get("return"))


@cache
def _find_hints(module_name, qualified_name):
    """The annotations of a function or method of the package. Nested functions have none."""
    if not str(module_name).startswith("discjax.") or "<" in qualified_name:
        return {}
    member = sys.modules[module_name]
    for name in qualified_name.split("."):
        member = getattr(member, "__dict__", {}).get(name)
    function = inspect.unwrap(getattr(member, "fget", member))
    return get_type_hints(function) if inspect.isfunction(function) else {}


def _check_value(label, value, hint):
    if isinstance(value, tuple) and get_origin(hint) is tuple:
        for element, element_hint in zip(value, get_args(hint), strict=False):
            _check_value(label, element, element_hint)
    elif hasattr(value, "_fields") and isinstance(value, tuple):
        hints = _get_field_hints(type(value))
        for name, field in zip(value._fields, value, strict=False):  # a stored tuple can be shorter
            _check_value(f"{type(value).__name__}.{name}", field, hints.get(name))
    elif isinstance(value, jax.Array | np.ndarray) and value.dtype != jax.dtypes.float0:
        options = _list_options(hint)
        shapes = [_make_duck_type(x) for x in options if _is_shape(x)]
        is_unconstrained = Any in options or jax.Array in options
        if shapes and not is_unconstrained and not any(isinstance(value, x) for x in shapes):
            violations.add(f"{label} is {value.dtype} of rank {value.ndim}, not {hint}")


_get_field_hints = cache(get_type_hints)


def _list_options(hint):
    if isinstance(hint, TypeAliasType):
        return _list_options(hint.__value__)
    if get_origin(hint) in (Union, UnionType):
        return [option for member in get_args(hint) for option in _list_options(member)]
    return [hint]


def _is_shape(hint):
    return inspect.isclass(hint) and issubclass(hint, AbstractArray)


@cache
def _make_duck_type(hint):
    """The same shape and dtype for any array type, since NumPy arrays pass as JAX arrays."""
    return hint.dtype[Any, hint.dim_str]
