"""A step's timelines as a Perfetto trace, and as a page that needs no network."""

import html
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import plotly.graph_objects as go
from plotly.colors import qualitative

from warpsmith.evaluators.step.timeline import Launch, Timeline

_OTHER, _LANES = "#9aa0a6", 100


def trace(timelines: Mapping[str, Timeline], title: str) -> str:
    """In Chrome's trace event format. Each side is a process, and a launch's slice is the time that it is resident."""
    events: list[dict[str, Any]] = []
    for pid, (side, timeline) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"{side}: {title}"}})
        tracks = {}
        for part, launch, lane in _in_lanes(timeline.laid_out()):
            tracks[tid := 1 + _LANES * launch.stream + lane] = f"stream {launch.stream}, lane {lane}"
            facts = {"part": part, "adds_us": round(launch.us, 3), "assumed": launch.assumed}
            times = {"ts": round(launch.start, 3), "dur": round(launch.end - launch.start, 3)}
            events.append({"ph": "X", "pid": pid, "tid": tid, "name": launch.name, **times, "args": facts})
        events += [
            {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": name}}
            for tid, name in tracks.items()
        ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def page(timelines: Mapping[str, Timeline], title: str) -> str:
    """The whole step, and then each part. A bar is what a launch adds to its stream."""
    targets = dict.fromkeys(
        launch.target for each in timelines.values() for _, launch in each.laid_out() if launch.target
    )
    colours, plan = dict(zip(targets, itertools.cycle(qualitative.Safe))), next(iter(timelines.values())).plan
    whole = {side: [launch for _, launch in each.laid_out() if not launch.stream] for side, each in timelines.items()}
    figures = [_figure("The whole step", whole, colours, labelled=False)]
    for part in plan.parts:
        sides = {side: each.parts[part.name] for side, each in timelines.items()}
        figures.append(_figure(f"{part.name}, {plan.order.count(part.name)} in a step", sides, colours, labelled=True))
    options = {"full_html": False, "config": {"displaylogo": False}}
    body = "".join(figure.to_html(include_plotlyjs=not index, **options) for index, figure in enumerate(figures))
    head = '<!doctype html><meta charset="utf-8"><title>One decode step</title><body style="font-family: sans-serif">'
    legend = "A bar is what a launch adds to its stream. Hatched ones are assumed."
    return f"{head}<h2>{html.escape(title)}</h2><p>{legend}</p>{body}"


def _figure(title: str, sides: Mapping[str, list[Launch]], colours: Mapping[str, str], labelled: bool) -> go.Figure:
    bars = [(side + f", stream {each.stream}" * bool(each.stream), each) for side, own in sides.items() for each in own]
    names, rows = [html.escape(each.name) for _, each in bars], dict.fromkeys(row for row, _ in bars)
    bar = go.Bar(
        orientation="h",
        y=[row for row, _ in bars],
        base=[each.end - each.us for _, each in bars],
        x=[each.us for _, each in bars],
        text=names if labelled else None,
        textposition="inside",
        textangle=0,
        hovertext=[f"{name}, {each.us:.2f} us" for name, (_, each) in zip(names, bars, strict=True)],
        hoverinfo="text",
        marker={
            "color": [colours.get(each.target, _OTHER) for _, each in bars],
            "pattern": {"shape": ["/" * each.assumed for _, each in bars]},
            "line": {"width": int(labelled)},
        },
    )
    layout = {
        "height": 130 + 40 * len(rows),
        "margin": {"t": 40, "l": 140},
        "template": "plotly_white",
        "barmode": "overlay",
    }
    axes = {"xaxis": {"title": {"text": "us, estimated"}}, "yaxis": {"autorange": "reversed"}}
    return go.Figure(bar, {"title": {"text": html.escape(title)}, **layout, **axes})


def _in_lanes(launches: Iterable[tuple[str, Launch]]) -> Iterator[tuple[str, Launch, int]]:
    """Launches of one stream overlap under PDL, and the slices of one track may not."""
    ends: dict[tuple[int, int], float] = {}
    for part, launch in launches:
        lane = next(each for each in itertools.count() if ends.get((launch.stream, each), -1e9) + 0.002 <= launch.start)
        ends[launch.stream, lane] = launch.end
        yield part, launch, lane
