"""Tokens a second against drafts, as a page that needs no network."""

import html

import plotly.graph_objects as go

from warpsmith.serving.draft.plan import Plan


def page(plan: Plan) -> str:
    figure, total = go.Figure(), plan.objective == "total"
    for chosen in plan.best.points:
        own = [(trial, p) for trial in plan.trials for p in trial.points if p.batch == chosen.batch]
        own.sort(key=lambda pair: pair[0].block)
        figure.add_scatter(
            name=f"batch {chosen.batch}",
            mode="markers" if plan.source == "measured" else "lines+markers",
            x=[trial.block for trial, _ in own],
            y=[point.user_tps * (point.batch if total else 1) for _, point in own],
            text=[
                html.escape(f"{p.rows} rows, {p.step_ms:.2f} ms a step {' '.join(t.options.values())} {t.problem[:80]}")
                for t, p in own
            ],
            marker={"size": 10, "symbol": ["circle-open" if t.block and not p.drafts else "circle" for t, p in own]},
        )
    figure.add_vline(plan.drafts, line={"dash": "dash", "color": "#1f9d61"})
    figure.update_layout(
        template="plotly_white",
        showlegend=True,
        title={"text": html.escape(plan.summary), "subtitle": {"text": "An open mark has speculation turned off."}},
        xaxis={"title": {"text": "num_speculative_tokens"}, "dtick": 1},
        yaxis={"title": {"text": f"tok/s {'in total' if total else 'per user'}, {plan.source}"}, "rangemode": "tozero"},
    )
    return str(figure.to_html(include_plotlyjs=True, config={"displaylogo": False}))
