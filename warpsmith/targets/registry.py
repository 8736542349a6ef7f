"""Finds the installed models, which distributions announce as entry points."""

import importlib.metadata
from functools import cache

from warpsmith.errors import InputError
from warpsmith.targets.model import Model

ENTRY_POINTS = "warpsmith.models"


@cache
def models() -> dict[str, Model]:
    """By name, with warpsmith's own first."""
    points = importlib.metadata.entry_points(group=ENTRY_POINTS)
    found: dict[str, Model] = {}
    owners: dict[str, str] = {}
    for point in sorted(points, key=lambda point: (not point.module.startswith("warpsmith."), point.name)):
        model = _load(point)
        for name in (model.name, *model.target_folders):
            if name != name.lower():
                raise InputError(f"{model.package}: the name {name!r} must be in lower case")
            if name in owners:
                raise InputError(f"{owners[name]} and {model.package} both bring {name!r}; rename it or remove one")
            owners[name] = model.package
        found[model.name] = model
    if not found:
        raise InputError("no model is registered; install warpsmith with pip, which writes its entry points")
    return found


def default_model() -> Model:
    """For a command that is given no target, run or model."""
    return next(iter(models().values()))


def model_of(target: str) -> Model | None:
    return next((model for model in models().values() if target in model.target_folders), None)


def _load(point: importlib.metadata.EntryPoint) -> Model:
    try:
        if not isinstance(model := point.load(), Model):
            raise TypeError(f"it is a {type(model).__name__}, not a warpsmith.targets.model.Model")
        if not model.target_folders:
            raise ValueError(f"{model.folder} has no targets/NAME/contract.py")
    except Exception as error:
        origin = f" of {point.dist.name}" if point.dist else ""
        raise InputError(f"the model {point.value}{origin} cannot be loaded: {error}") from error
    return model
