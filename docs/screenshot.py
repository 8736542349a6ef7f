"""Makes docs/review.png from the review page of the demo's run: `make screenshot`. It needs Chromium on the PATH."""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

WARPSMITH = (sys.executable, "-m", "warpsmith")
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def photograph(url: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 1400})
        page.goto(url)
        page.wait_for_selector("#candidate .decision")
        page.screenshot(path=Path(__file__).with_name("review.png"))


def main(run: str) -> None:
    """The page is opened at the first candidate that failed, which is the planted race."""
    demo = [*WARPSMITH, "optimize", "kda_decode", "--run-dir", run, "--estimate", "--gpu", "gb300", "--json"]
    failed = next(each for each in json.loads(subprocess.check_output(demo))["candidates"] if each["verdict"] == "fail")
    with subprocess.Popen([*WARPSMITH, "review", run, "--web", "--json"], stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            photograph(f"{json.loads(server.stdout.readline())['url']}#{failed['id']}")
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else folder)
