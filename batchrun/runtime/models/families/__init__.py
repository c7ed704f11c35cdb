"""The architectures that batchrun implements itself, which make up the "tuned path".

Each file here holds a subclass of Family. Importing the file enters that in FAMILIES, so no list has to be kept.
"""

import importlib
import pkgutil

from batchrun.runtime.models.families.family import FAMILIES

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["FAMILIES"]
