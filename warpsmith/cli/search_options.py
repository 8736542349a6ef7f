"""The options of `optimize`: the language model, the budget and the search."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from warpsmith.agent.options import DOLLARS, Limits, ModelOptions, SearchOptions
from warpsmith.cli import common
from warpsmith.cli.groups import Group
from warpsmith.errors import InputError


def _model(
    model: Annotated[str | None, typer.Option(help="Without one, a shipped series of patches is replayed.")] = None,
    base_url: Annotated[
        str | None, typer.Option(envvar="OPENAI_BASE_URL", help="Of an OpenAI-compatible endpoint.")
    ] = None,
    api: Annotated[
        Literal["chat", "responses"] | None,
        typer.Option(case_sensitive=False, help="Default: chat with a base URL, else responses."),
    ] = None,
    api_key_env: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The variable that holds the endpoint's key. Default: OPENAI_API_KEY for OpenAI or $OPENAI_BASE_URL, "
            "and no key for any other.",
        ),
    ] = None,
    reasoning_effort: Annotated[str | None, typer.Option(help="Passed to the model as it is.")] = None,
    prices: Annotated[
        str | None,
        typer.Option(
            metavar="IN,READ,WRITE,OUT", help="USD per million input, cache read, cache write and output tokens."
        ),
    ] = None,
    price_file: common.PriceFileOption = None,
    model_timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds that a reply may go without a token.")
    ] = ModelOptions.timeout,
    outage_minutes: Annotated[
        float | None, typer.Option(min=0, help="How long to wait for the endpoint. Default: 1/30 of --max-minutes.")
    ] = None,
) -> ModelOptions | None:
    if not model:
        return None
    rates = None if prices is None else _parse_prices(prices)
    return ModelOptions(
        model, base_url, api, api_key_env, reasoning_effort, rates, price_file, model_timeout, outage_minutes
    )


def _parse_prices(text: str) -> tuple[float, float, float, float]:
    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        rates = []
    if len(rates) != 4 or not all(0 <= rate < math.inf for rate in rates):
        raise InputError(
            f"--prices {text!r} must be four numbers, such as 3,0.3,3,15: input, cache read, cache write, output"
        )
    return rates[0], rates[1], rates[2], rates[3]


def _limits(
    max_steps: Annotated[int, typer.Option(min=0, help="Replies of the model, or patches replayed.")] = Limits.steps,
    max_minutes: Annotated[float, typer.Option(min=0)] = Limits.minutes,
    max_tokens: Annotated[int, typer.Option(min=0, help="Sent and received, over all steps.")] = Limits.tokens,
    max_dollars: Annotated[
        float | None, typer.Option(min=0, help=f"Needs the model's prices. Default: {DOLLARS}.")
    ] = None,
    no_dollar_cap: Annotated[bool, typer.Option("--no-dollar-cap", help="Run with no budget of dollars.")] = False,
) -> Limits:
    if no_dollar_cap and max_dollars is not None:
        raise InputError("--max-dollars sets the budget that --no-dollar-cap waives; give one")
    return Limits(max_steps, max_minutes, max_tokens, math.inf if no_dollar_cap else max_dollars)


def _search(
    hint: Annotated[list[str] | None, typer.Option(help="For the model; repeatable. Later: `warpsmith hint`.")] = None,
    lineages: Annotated[
        int | None, typer.Option(min=1, max=64, help="That run side by side. Default: one for each 40 steps, up to 4.")
    ] = None,
    attempt_steps: Annotated[
        int, typer.Option(min=1, help="Replies before the context starts afresh.")
    ] = SearchOptions.attempt_steps,
    near_floor: Annotated[
        float, typer.Option(min=1, help="Stop at this multiple of the floor.")
    ] = SearchOptions.near_floor,
    example: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="RUN", help="Show its best kernel. Default: this target's two latest runs beside this one."
        ),
    ] = None,
    no_examples: Annotated[bool, typer.Option("--no-examples")] = False,
    trials: common.TrialsOption = SearchOptions.trials,
    study_url: common.StudyUrlOption = None,
) -> SearchOptions:
    examples = [] if no_examples else example
    return SearchOptions(hint or (), lineages, attempt_steps, near_floor, examples, trials, study_url)


ModelGroup = Annotated[ModelOptions | None, Group(_model)]
LimitsGroup = Annotated[Limits, Group(_limits)]
SearchGroup = Annotated[SearchOptions, Group(_search)]
