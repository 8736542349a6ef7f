import pytest

from warpsmith.agent import loop
from warpsmith.agent.budget import Budget
from warpsmith.agent.campaign import Search
from warpsmith.agent.controller import RunController
from warpsmith.agent.models import MODELS, Endpoint
from warpsmith.agent.options import Limits
from warpsmith.billing import Prices
from warpsmith.cli.terminal import Terminal
from warpsmith.runs.store import Run


@pytest.fixture
def optimize(evaluator, tmp_path):
    def go(server, api="chat", trials=0, search=None, endpoint=None, **limits):
        with server, Run.open_or_create(tmp_path / "run", evaluator.target, "gb300", "estimated") as run:
            budget = Budget(run, Limits(**limits), Prices(input=1000, cache_read=100, cache_write=2000, output=5000))
            model = MODELS[api](
                Endpoint(
                    **{"model": "scripted", "base_url": server.url, "named_variable": "OPENAI_API_KEY"}
                    | (endpoint or {})
                )
            )
            controller = RunController(run, evaluator, Terminal(False), trials)
            return run, loop.optimize(controller, budget, model, None, lambda _: search or Search()), budget

    return go
