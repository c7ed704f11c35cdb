"""The ways in which a layer mixes tokens. Each file here holds a subclass of Mixer, found without being listed."""

import importlib
import pkgutil

from batchrun.runtime.models.mixers.mixer import MIXERS, Mixer, State, StepTables

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["MIXERS", "Mixer", "State", "StepTables"]
