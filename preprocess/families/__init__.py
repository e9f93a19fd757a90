"""Vision model families. A module in this folder with a subclass of `Family` adds one."""

import importlib
import pkgutil

from preprocess.families.family import Family


def family_of(model_type: str) -> type[Family] | None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return next((one for one in Family.__subclasses__() if model_type in one.model_types), None)
