"""The fields of a model's config.json that its kernels are compiled for."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import pydantic

from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.schema import line_of


class ModelConfig(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A model declares its fields in a subclass, with the published model's values as their defaults."""

    @classmethod
    def values_in(cls, text_config: Any) -> Mapping[str, Any]:
        """By field. Raises ValueError if it is another model's configuration."""
        return dict(text_config)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str = "") -> Self:
        """Raises ValueError if it does not fit, with the lines in `source`."""
        values = cls.values_in(config.get("text_config") or config)
        try:
            return cls.model_validate({name: values.get(name) for name in cls.model_fields})
        except pydantic.ValidationError as error:
            problems = []
            for each in error.errors():
                key = json.dumps(name := each["loc"][0])
                where = f" (line {line_of(source, [key])})" if key in source else ""
                problems.append(f"{name} is {each['input']!r}{where}: {each['msg']}")
            raise ValueError("; ".join(problems)) from None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        path = path / "config.json" if path.is_dir() else path
        text = read_text(path)
        try:
            return cls.from_config(dict(json.loads(text)), text)
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: {error}") from None

    def differences(self, other: Self, names: Iterable[str]) -> list[str]:
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        return [f"{name} is {own}, not {wanted}" for name, (own, wanted) in pairs.items() if own != wanted]
