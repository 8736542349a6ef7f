"""Checks the TOML and JSON that people write against a pydantic model. An error has the file and the line."""

import json
import re
import tomllib
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from warpsmith.errors import InputError, unknown
from warpsmith.files import read_text

Model = TypeVar("Model", bound=pydantic.BaseModel)


def line_of(text: str, words: Sequence[object]) -> int:
    """Of the last of `words`, each looked for after the one before it and outside comments."""
    at = 0
    for word in words:
        found = re.search(rf"(?m)^[^#\n]*?({re.escape(str(word))})", text[at:])
        at += found.start(1) if found else 0
    return text.count("\n", 0, at) + 1


def parse_toml(text: str, where: str, model: type[Model]) -> Model:
    try:
        return model.model_validate(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        at = re.search(r"at line (\d+)", str(error))
        shown = ": " + ascii(text.split("\n")[int(at[1]) - 1][:80]) if at else ""  # it may hold what cannot be seen
        raise InputError(f"{where}: {error}{shown}") from None
    except pydantic.ValidationError as error:
        message, path = explain(error, model)
        raise InputError(f"{where}:{line_of(text, path)}: {message}") from None


def json_lines(path: Path, model: type[Model]) -> Iterator[Model]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                yield model.model_validate(json.loads(line, object_pairs_hook=unique_keys))
            except pydantic.ValidationError as error:
                raise InputError(f"{path}:{number}: {explain(error, model)[0]}") from None
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", error)
                raise InputError(f"{path}:{number}: each line must be one JSON object: {problem}") from None


def read_stored(path: Path, model: type[Model], what: str) -> Model:
    """A JSON file that warpsmith wrote. The model's `format` field has the latest version that it reads."""
    try:
        fields = dict(json.loads(read_text(path)))
    except InputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not {what}, or is cut short: {error}") from None
    if fields.get("format") not in range(1, (version := model.model_fields["format"].default) + 1):
        found = f"has format {fields['format']}, and this warpsmith reads up to {version}" if "format" in fields else ""
        raise InputError(f"{path} {found or f'is not {what}'}")
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        raise InputError(f"{path} is not {what}: {explain(error, model)[0]}") from None


def explain(error: pydantic.ValidationError, model: type[pydantic.BaseModel]) -> tuple[str, list[str]]:
    """The first problem, and the keys that lead to it. A misspelt key comes before the key that it leaves missing."""
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    path: list[str] = []
    kind: Any = model
    for part in first["loc"]:
        if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
            if part not in kind.model_fields:
                return unknown("key", part, kind.model_fields), [*path, str(part)]
            kind = kind.model_fields[str(part)].annotation
        elif typing.get_origin(kind) in (list, dict):
            kind = typing.get_args(kind)[-1]
        else:
            break  # the rest names a member of a union
        path += [part] * isinstance(part, str)  # type: ignore[list-item]
    message = first["msg"].removeprefix("Value error, ")
    if message.startswith("Input should") and not isinstance(first["input"], dict | list):
        message += f", and is {first['input']!r:.60}"
    return f"{'.'.join(path)}: {message}" if path else message, path


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)!r} is given twice")
    return fields
