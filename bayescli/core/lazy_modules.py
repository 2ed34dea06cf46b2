"""Deferral of modules that a dependency imports eagerly, but that bayescli does not use.

Function-level imports cannot avoid these modules, because the dependencies import them at their own top level. The
savings below were measured with `python -X importtime`, for a small solve that takes 0.9 s in total:

- Beautiful Soup, which decodes every spec, imports `soupsieve` and `charset_normalizer`: 0.10 to 0.13 s.
- SciPy imports every attribute of NumPy, including `numpy.testing` and `numpy.f2py`: about 0.14 s.

Only the command line defers modules. The Python API leaves the `sys.modules` of its caller unchanged.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def defer_import(name: str) -> None:
    """Put a proxy for the module `name` in `sys.modules`, which imports that module on the first attribute access.

    Nothing changes if the module is already imported, or is not installed.
    """
    if name in sys.modules:
        return
    spec = find_spec(name)
    if spec is None:
        return
    proxy = ModuleType(name)

    def load_attribute(attribute_name: str) -> Any:
        if sys.modules.get(name) is proxy:
            del sys.modules[name]
        return getattr(import_module(name), attribute_name)

    # Tools that scan `sys.modules` read `__file__`, which must not trigger the import.
    vars(proxy).update(__getattr__=load_attribute, __spec__=spec, __file__=None)
    sys.modules[name] = proxy
    package_name, _, submodule_name = name.rpartition(".")
    if package_name:
        setattr(sys.modules[package_name], submodule_name, proxy)
