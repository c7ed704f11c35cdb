"""Collects the architectures ("families") that batchrun implements itself, rather than running through transformers.

Each module here defines subclasses of Family, which register themselves in FAMILIES when imported. The loop below
imports every module, so a new family needs only a new file.
"""

import importlib
import pkgutil

from batchrun.runtime.models.families.family import FAMILIES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["FAMILIES"]
