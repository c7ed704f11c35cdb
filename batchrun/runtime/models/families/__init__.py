"""The models of the tuned path. Each file here holds a subclass of Family, which is found without being listed."""

import importlib
import pkgutil

from batchrun.runtime.models.families.family import FAMILIES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["FAMILIES"]
