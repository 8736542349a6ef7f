"""Renders the page. Every value is escaped, and the page's policy lets only our own two scripts run."""

import base64
import hashlib
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pygments
from markupsafe import Markup
from plotly.offline import get_plotlyjs
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_for_filename

from warpsmith.evaluators import feedback
from warpsmith.runs import progress
from warpsmith.runs.entries import Entry
from warpsmith.runs.page.chart import figure
from warpsmith.runs.patch import own_risks, patch_between, visible
from warpsmith.runs.reviews import Reviews
from warpsmith.runs.store import Run

_HERE = Path(__file__).parent


@cache
def _scripts() -> list[str]:
    return [get_plotlyjs(), (_HERE / "page.js").read_text(encoding="utf-8")]


@cache
def content_policy() -> str:
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in _scripts())
    sources = " ".join(f"'sha256-{each}'" for each in hashes)
    return (
        f"default-src 'none'; script-src {sources}; style-src 'unsafe-inline'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


def _highlight(source: str, name: str) -> list[Markup]:
    lexer = get_lexer_for_filename(name, stripnl=False)
    return list(map(Markup, pygments.highlight(visible(source), lexer, HtmlFormatter(nowrap=True)).split("\n")))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"highlight": _highlight, "quote": lambda path: shlex.quote(str(path))}
    environment.globals |= {"feedback": feedback, "state_of": progress.state_of}
    return environment


class Page:
    def __init__(self, run: Run, *, live: bool) -> None:
        """A live page asks the server for each candidate, and can send it decisions."""
        self._run = run
        self._shared = {"run": run, "reviews": Reviews(run), "live": live}

    def whole(self) -> str:
        run = self._run
        risks = {e.id: own_risks(run, e) for e in run.entries.values()}
        candidates = {} if self._shared["live"] else {e.id: Markup(self.candidate(e)) for e in run.entries.values()}
        return self._render(
            "page.html",
            risks=risks,
            candidates=candidates,
            places=progress.places(run),
            gains=list(filter(None, (progress.kit_gain(run), progress.own_gain(run)))),
            figure=figure(run),
            policy=content_policy(),
            scripts=map(Markup, _scripts()),
            style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        )

    def candidate(self, entry: Entry) -> str:
        run, parent = self._run, self._run.parent(entry)
        # Approving a candidate approves all that its ancestors did.
        total = patch_between(run, run.start, entry) if parent and parent is not run.start else None
        return self._render("candidate.html", entry=entry, patch=patch_between(run, parent, entry), total=total)

    def _render(self, template: str, **values: Any) -> str:
        return _environment().get_template(template).render(self._shared | values)
