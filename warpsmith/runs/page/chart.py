"""Time against candidate, as a plotly figure. It holds no text that a model wrote."""

from typing import Any

from warpsmith.runs.store import Run

_GREY, _BLUE, _GREEN, _RED, _AMBER = "#8b949e", "#3b82f6", "#1f9d61", "#e5484d", "#c98a12"


def figure(run: Run) -> dict[str, Any] | None:
    """By the quick tier, which every candidate goes through."""
    order = {name: index for index, name in enumerate(run.entries)}
    times = {e.id: e.quick_us for e in run.entries.values() if e.quick_us}
    if not times:
        return None
    floor = run.entries[next(iter(times))].verdicts["quick"].floor_us
    levels = {"floor": floor, **run.baselines()} | ({"start": times[run.start.id]} if run.start.id in times else {})
    top = 1.12 * max(*times.values(), *levels.values())
    edges = [
        point
        for name, us in times.items()
        if (parent := run.entries[name].parent) in times
        for point in ((order[parent], times[parent]), (order[name], us), (None, None))
    ]

    def points(label: str, names: list[str], colour: str, symbol: str, size: int) -> dict[str, Any]:
        return {
            "name": label,
            "mode": "markers",
            "x": [order[name] for name in names],
            "customdata": names,
            "y": [times.get(name, top) for name in names],
            "marker": {"color": colour, "symbol": symbol, "size": size},
            "hovertemplate": "%{customdata}" + (": %{y:.2f} µs" if label != "did not pass" else "") + "<extra></extra>",
        }

    failed = [name for name, entry in run.entries.items() if run.failure(entry)]
    lineage = {"x": [x for x, _ in edges], "y": [y for _, y in edges], "line": {"color": _BLUE, "width": 1}}
    data = [
        {"mode": "lines", "hoverinfo": "skip", "showlegend": False, "opacity": 0.5, **lineage},
        points("passed", [name for name in times if name not in failed], _BLUE, "circle", 9),
        points("did not pass", failed, _RED, "x", 9),
        points("best", [run.best.id] if run.best and run.best.id in times else [], _GREEN, "star", 15),
    ]
    for name, us in levels.items():
        line = {"color": {"floor": _GREEN, "start": _GREY}.get(name, _AMBER), "width": 1.2, "dash": "dash"}
        data.append(
            {"name": f"{name} {us:.2f}", "mode": "lines", "x": [-0.5, len(order) - 0.5], "y": [us, us], "line": line}
            | {"hoverinfo": "skip"}
        )
    axis = {"gridcolor": "#8b949e26", "zeroline": False, "fixedrange": len(order) < 60}
    ticks = {"tickprefix": "c", "showgrid": False, "dtick": max(1, len(order) // 20)}
    layout = {
        "height": 250,
        "margin": {"l": 52, "r": 8, "t": 8, "b": 26},
        "font": {"color": _GREY, "size": 12},
        "paper_bgcolor": "#0000",
        "plot_bgcolor": "#0000",
        "hovermode": "closest",
        "legend": {"y": 0.5},
        "xaxis": axis | ticks | {"range": [-0.5, len(order) - 0.5]},
        "yaxis": axis | {"title": {"text": f"µs, {run.header.source}"}, "range": [0, 1.06 * top]},
    }
    return {"data": data, "layout": layout}
