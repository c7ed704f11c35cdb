"""Mixers: the part of a decoder layer that lets tokens see each other, such as attention.

Every module in this package is imported below, which registers its Mixer subclass in MIXERS.
"""

import importlib
import pkgutil

from batchrun.runtime.models.mixers.mixer import MIXERS, Mixer, State, StepTables

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["MIXERS", "Mixer", "State", "StepTables"]
