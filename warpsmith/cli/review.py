import json
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError
from warpsmith.files import write_atomically


def review(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder. The run may still be going on.")],
    show: Annotated[str | None, typer.Option(metavar="ID", help="Show a candidate's patch: c3, or best.")] = None,
    against: Annotated[str | None, typer.Option(metavar="ID", help="With --show. Default: its parent.")] = None,
    approve: Annotated[str | None, typer.Option(metavar="ID", help="Allow this candidate to be exported.")] = None,
    reject: Annotated[str | None, typer.Option(metavar="ID")] = None,
    note: Annotated[str, typer.Option(help="Kept with the decision.")] = "",
    seen: Annotated[str | None, typer.Option("--hash", help="Decide only if the candidate has this hash.")] = None,
    web: Annotated[bool, typer.Option("--web", help="Serve the review page on loopback.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --web. Default: any free one.")] = 0,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write that page as one offline file.")] = None,
    as_json: common.JsonOption = False,
) -> None:
    """List a run's candidates, show their patches, and approve or reject them."""
    if sum(bool(each) for each in (show, approve, reject, web, html)) > 1:
        raise InputError("give only one of --show, --approve, --reject, --web and --html")
    if (against and not show) or ((note or seen) and not (approve or reject)):
        raise InputError("--against goes with --show, and --note and --hash with --approve or --reject")

    from warpsmith.cli import review_text
    from warpsmith.cli.terminal import Terminal
    from warpsmith.runs.reviews import Reviews
    from warpsmith.runs.store import Run

    terminal = Terminal(as_json)
    with Run(run_dir, writable=False) as run:
        if not run.entries:
            raise InputError(f"the run in {run_dir} has no candidate yet")
        reviews = Reviews(run)
        if web:
            return _serve(run_dir, port, as_json)
        if html:
            from warpsmith.runs.page.render import Page

            write_atomically(html, Page(run, live=False).whole())
            terminal.say(f"Wrote {html}")
            result: object = {"html": str(html.resolve())}
        elif name := approve or reject:
            result = review_text.decide(terminal, run, reviews, run.entry(name), bool(approve), note, seen)
        elif show:
            entry = run.entry(show)
            result = review_text.show(
                terminal, run, reviews, run.entry(against) if against else run.parent(entry), entry
            )
        else:
            result = review_text.overview(terminal, run, reviews)
    if as_json:
        common.emit(json.dumps(result))


def _serve(run_dir: Path, port: int, as_json: bool) -> None:
    from warpsmith.runs.page.server import ReviewServer

    with ReviewServer(run_dir, port) as server:
        common.emit(json.dumps({"url": server.url}) if as_json else f"Open {server.url}\nCtrl-C stops.")
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            return
