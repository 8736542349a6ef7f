"""A target's tuned.json: by GPU and row bucket, the parameters to compile with."""

import difflib
import functools
import json
import sys
from math import inf
from typing import Any

from warpsmith.buckets import BUCKETS
from warpsmith.errors import InputError, unknown
from warpsmith.hardware import gpu_named
from warpsmith.schema import line_of, unique_keys
from warpsmith.targets.space import Parameter, Space, Value


def parse_tuned(text: str, where: str) -> dict[str, Any]:
    """A name that nothing would ever look up is an error."""
    try:
        tuned = json.loads(text, object_pairs_hook=unique_keys)
        if not all(isinstance(entry["config"], dict) for buckets in tuned.values() for entry in buckets.values()):
            raise TypeError("a config is not an object")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{where} is not a file that `warpsmith tune` wrote: {error!r}") from None
    found = {}
    for gpu, buckets in tuned.items():
        try:
            name = gpu_named(gpu).name
        except InputError as error:
            raise InputError(f"{where}:{line_of(text, [gpu])}: {error}") from None
        if name in found:
            raise InputError(f"{where}:{line_of(text, [gpu])}: {gpu} is given twice")
        for bucket in buckets.keys() - BUCKETS.keys():
            raise InputError(f"{where}:{line_of(text, [gpu, bucket])}: {unknown('row bucket', bucket, BUCKETS)}")
        found[name] = buckets
    return found


def checked(text: str, where: str, space: Space) -> dict[str, Any]:
    """With each value as the space spells it.

    A mistake is an error. What only an earlier version of the space had gives way to the default, and that is said.
    """
    tuned = parse_tuned(text, where)
    for gpu, bucket, config in ((g, b, entry["config"]) for g, each in tuned.items() for b, entry in each.items()):
        for name, value in config.items():
            parameter = space.parameters.get(name)
            if parameter and (meant := _meant(parameter, value)) is not None:
                config[name] = meant
                continue
            if parameter:
                problem = f"{name} is {json.dumps(value)[:60]}, and space.toml allows {json.dumps(parameter.values)}"
                stale = type(value) in map(type, parameter.values) and value == value and value not in (inf, -inf)
            else:
                problem = unknown("parameter", name, space.parameters)
                stale = not difflib.get_close_matches(name.lower(), space.parameters.keys() - config.keys(), 1, 0.8)
            line = line_of(text.lower(), [gpu, f'"{bucket}"', f'"{name.lower()}"'])
            if not stale:
                raise InputError(f"{where}:{line}: {problem}")
            _say_once(f"{where}:{line}: {problem}, so it is left out")
    return tuned


@functools.cache
def _say_once(note: str) -> None:
    print(note, file=sys.stderr)


def _meant(parameter: Parameter, value: Any) -> Value | None:
    """4.0 and "4" mean 4, and "True" means true."""
    if parameter.allows(value):
        return value

    def spelling(each: object) -> object:
        try:
            return float(str(each))
        except ValueError:
            return str(each).strip().lower()

    alike = [each for each in parameter.values if spelling(each) == spelling(value)]
    return alike[0] if len(alike) == 1 else None
