"""For the launcher of a chain of targets, whose buffers and constants are named `step_name`."""

import inspect
from collections import namedtuple
from types import ModuleType
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass.cute import Pointer


def of_step(step: str, fields: Any, *shared: str, **links: Pointer) -> Any:
    """That step's part of `buffers` or of `cfg`, under its own names. It also gets those that are `shared`."""
    prefix, named = f"{step}_", fields._asdict()
    own = {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}
    own |= {name: named[name] for name in shared} | links
    return namedtuple("Step", own)(**own)


def launch_step(step: str, kernel: ModuleType, buffers: Any, cfg: Any, stream: CUstream, **links: Pointer) -> None:
    """Calls the `launch` of the step's own kernel. `links` are the buffers that it has from earlier steps."""
    own = of_step(step, buffers, "rank", **links)
    given = {**own._asdict(), "buffers": own, "cfg": of_step(step, cfg, "sms", "arch"), "stream": stream}
    kernel.launch(*(given[name] for name in inspect.signature(kernel.launch).parameters))
