"""The review page, in Chromium."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from support import BARRIER, FASTER, cli, command, fake_gpu_environment, row_norm
from support.runs import make_run

from warpsmith.runs.store import Run


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    expect.set_options(timeout=60_000)  # the machine may be busy
    page, complaints = browser.new_page(), []
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text) if "Policy" in message.text else None)
    yield page
    page.close()
    assert not complaints


@pytest.fixture
def url(run_folder):
    with subprocess.Popen(command("review", run_folder, "--web", "--json"), stdout=subprocess.PIPE) as server:
        yield json.loads(server.stdout.readline())["url"]
        server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def decided(run_folder):
    return {each["id"]: each["decision"] for each in cli("review", run_folder)[0]["candidates"] if each["decision"]}


def test_the_offline_file_shows_everything_and_runs_no_model_text(page, run_folder, tmp_path):
    cli("review", run_folder, "--html", file := tmp_path / "review.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    expect(page.locator("#risks")).to_contain_text("removes sync_threads")
    expect(page.locator("header")).to_contain_text("$4.50")
    expect(page.locator("header")).to_contain_text("estimated on gb300")
    expect(page.locator("#chart .legend")).to_contain_text("floor")
    expect(page.locator(".trials tr")).to_have_count(4)
    page.keyboard.press("k")
    expect(page.locator(".title")).to_contain_text("<script>window.ran=1</script> [red]x \\x1b[2J \\u202e")
    expect(page.locator(".added .c1")).to_contain_text("<img src=x")
    page.locator("#risks a").click()
    expect(page.locator(".pin .error", has_text="race")).to_have_count(2)
    expect(page.locator(".removed + .pin")).to_contain_text("removes sync_threads")
    assert page.evaluate("window.ran") is None and not page.locator("img, button").count()
    assert requests == [file.as_uri()]


def test_deciding_in_the_browser(page, run_folder, url):
    page.goto(url + "#c1")
    expect(page.get_by_role("button", name="Approve")).to_be_disabled()
    page.locator("nav a[data-id=c4]").click()
    expect(page.locator(".title")).to_contain_text("Tune c3")
    page.get_by_label("Note").press_sequentially("ok <b>jk</b>")
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("nav .approved")).to_have_count(1)
    expect(page.locator(".decision")).to_contain_text("ok <b>jk</b>")
    assert [(name, each["approved"]) for name, each in decided(run_folder).items()] == [("c4", True)]


def test_another_site_cannot_decide(run_folder, url):
    address, content = urlsplit(url), cli("review", run_folder)[0]["candidates"][4]["hash"]

    def post(path=address.path, content=content, **headers):
        connection = http.client.HTTPConnection(address.netloc)
        body = json.dumps({"candidate": "c4", "content": content, "approved": True, "note": ""})
        connection.request("POST", path + "decisions", body, headers)
        return connection.getresponse().status

    own = f"http://{address.netloc}"
    assert post("/", Origin=own) == post("/guess/", Origin=own) == 403
    assert post() == post(Origin="null") == post(Origin="http://127.0.0.1:1") == 403
    assert post(Host="rebound.invalid", Origin="http://rebound.invalid") == 403
    assert post(content="0" * 64, Origin=own) == post(content="", Origin=own) == 400
    assert not decided(run_folder) and post(Origin=own) == 200 and decided(run_folder)


def test_a_note_is_kept_and_a_double_click_decides_once(page, run_folder, url):
    page.goto(url + "#c3")
    page.get_by_label("Note").fill("Too early")
    for name in ("c4", "c3"):
        page.locator(f"nav a[data-id={name}]").click()
        expect(page.locator(".decision")).to_have_attribute("data-candidate", name)
    expect(page.get_by_label("Note")).to_have_value("Too early")
    page.get_by_role("button", name="Reject").dblclick()
    expect(page.locator("nav a[data-id=c4]")).to_contain_text("has rejected c3")
    page.locator("nav a[data-id=c4]").click()
    expect(page.locator(".ancestor")).to_contain_text("Too early")
    assert len((run_folder / "reviews.jsonl").read_text().splitlines()) == 1


def test_the_panel_has_no_live_button_while_another_candidate_loads(page, url):
    page.goto(url + "#c4")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    held = []
    page.route("**/candidates/c3", lambda route: held.append(route))
    page.locator("nav a[data-id=c3]").click()
    expect(page.locator("button:enabled")).to_have_count(0)
    expect(page.locator(".title")).to_contain_text("Tune c3")
    page.unroute_all(behavior="ignoreErrors")


def test_keys_scroll_and_a_narrow_window_cuts_nothing_off(page, run_folder, url):
    with Run(run_folder) as run:
        for number in range(20):
            run.add(row_norm(("1e-30", f"{number}e-30")), run.start, "a model", "A word " * 9 + "x" * 200)
    page.set_viewport_size({"width": 380, "height": 600})
    for name in ("c1", "c4"):
        page.goto(f"{url}#{name}")
        expect(page.locator(".decision")).to_have_attribute("data-candidate", name)
        cut = """[document.documentElement, ...document.querySelectorAll("nav, article, .risks li, .file, .scroll")]
            .filter((each) => each.scrollWidth > each.clientWidth + 1).map((each) => each.className || each.tagName)"""
        assert page.evaluate(cut) == []
    for number in range(5, 20):
        page.keyboard.press("j")
        expect(page.locator("nav .current")).to_have_attribute("data-id", f"c{number}")
    expect(page.locator("nav .current")).to_be_in_viewport()


def test_while_a_run_goes_on_its_fastest_line_leads(page, evaluator, tmp_path):
    moved = row_norm(FASTER, (BARRIER, "    cute.arch.barrier(barrier_id=1)\n"))
    cli(
        "review",
        make_run(tmp_path / "run", evaluator, row_norm(), [(moved, "Early")]),
        "--html",
        tmp_path / "page.html",
    )
    page.goto((tmp_path / "page.html").as_uri())
    expect(page.locator("#risks")).to_contain_text("in c1, which leads")
    expect(page.locator("nav .legend")).to_contain_text("quick tier")


def test_after_a_kit_is_imported(page, run_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("kit", run_folder)
    subprocess.run([sys.executable, "kit/run.py"], env=os.environ | fake_gpu_environment(), check=True)
    report = json.loads((results := tmp_path / "results.json").read_text())
    next(job for name, job in report["results"].items() if name.endswith("kernels"))["contenders"]["c4"] = {
        "problem": "out[3]"
    }
    results.write_text(json.dumps(report))
    best = cli("kit", "--import", results, status=1)[0]["best"]
    cli("review", run_folder, "--html", file := tmp_path / "page.html")
    page.goto(file.as_uri() + "#c4")
    expect(page.locator("header .gain").first).to_contain_text("measured on Emulated GB300")
    expect(page.locator("header .gain").first).to_contain_text(f"best, {best}")
    expect(page.locator("nav a.fail[data-id=c4]")).to_contain_text("failed on the GPU")
    expect(page.locator(".failure")).to_contain_text("out[3]")
    assert best != "c4" and "pass" not in page.locator(".facts").inner_text()
