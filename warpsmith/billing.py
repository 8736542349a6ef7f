"""What tokens cost at an API. The agent's budget and `warpsmith cost` both bill with this."""

import datetime
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import pydantic

from warpsmith.files import read_text
from warpsmith.schema import parse_toml

PRICE_FILE = Path(__file__).with_name("prices.toml")
Amount = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Usage:
    """Tokens. Each is in exactly one of these."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    cache_write_1h: int = 0


class Prices(pydantic.BaseModel, extra="forbid", frozen=True, strict=True):
    """US dollars per million tokens."""

    input: Amount
    cache_read: Amount
    output: Amount
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None
    tokens_per_second: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None = None
    first_token_seconds: Amount = 0

    def dollars(self, usage: Usage) -> float:
        rates = {kind: self.input if rate is None else rate for kind, rate in self}
        return float(sum(rates[kind] * count for kind, count in asdict(usage).items()) / 1e6)

    def unpriced(self, usage: Usage) -> list[str]:
        """The buckets of `usage` that are billed as input for want of a price."""
        return [kind for kind, count in asdict(usage).items() if count and getattr(self, kind) is None]


class PriceList(pydantic.BaseModel, extra="forbid", frozen=True, strict=True):
    date: datetime.date
    source: str = ""
    apis: dict[str, Prices] = pydantic.Field(min_length=1)

    @pydantic.field_validator("date", mode="before")
    @classmethod
    def _quoted(cls, value: object) -> object:
        return datetime.date.fromisoformat(value) if isinstance(value, str) else value

    @pydantic.field_validator("apis")
    @classmethod
    def _lower_case(cls, apis: dict[str, Prices]) -> dict[str, Prices]:
        if len(lowered := {name.lower(): prices for name, prices in apis.items()}) < len(apis):
            raise ValueError("two names differ only in letter case")
        return lowered

    def of(self, model: str) -> Prices | None:
        return self.apis.get(model.lower()) or self.apis.get(model.lower().rsplit("/")[-1])


def read_prices(path: Path | None = None) -> PriceList:
    return parse_toml(read_text(path or PRICE_FILE), str(path or PRICE_FILE), PriceList)
