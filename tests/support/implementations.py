"""Discovery of the classes that implement an interface, for contract tests."""

import inspect
import pkgutil
from importlib import import_module

import bayescli


def find_implementations(interface):
    """Import all of bayescli, and return the set of its concrete subclasses of `interface`."""
    for module in pkgutil.walk_packages(bayescli.__path__, "bayescli."):
        if not module.name.endswith("__main__"):
            import_module(module.name)
    classes = [interface]
    for base in classes:
        classes += base.__subclasses__()
    return {cls for cls in classes if cls.__module__.startswith("bayescli.") and not inspect.isabstract(cls)}
