"""Which prices a run's dollars are counted by."""

import math
from pathlib import Path

from warpsmith.agent.models import Endpoint
from warpsmith.agent.options import Limits, ModelOptions
from warpsmith.billing import Prices, read_prices
from warpsmith.errors import InputError


def prices_of(model: ModelOptions, endpoint: Endpoint, limits: Limits) -> tuple[Prices | None, str]:
    """With what the user should know of them."""
    if model.prices:
        return Prices(**dict(zip(("input", "cache_read", "cache_write", "output"), model.prices, strict=True))), ""
    if known := read_prices(Path(model.price_file) if model.price_file else None).of(model.name):
        return known, ""
    if limits.dollars == math.inf:
        return None, f"The prices of {model.name} are unknown, so its dollars are not counted."
    if endpoint.is_local and limits.dollars is None:
        free = Prices(input=0, cache_read=0, output=0)
        return free, "The endpoint is on this machine, so it counts as free. If it leads to a paid one, give --prices."
    raise InputError(
        f"the dollar budget needs the prices of {model.name}; give --prices or --price-file, "
        "or run with no such budget by --no-dollar-cap"
    )
