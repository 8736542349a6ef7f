"""The review page, in Chromium."""

import http.client
import json
import os
import shutil
import signal
import subprocess
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from support import cli, command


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
    expect(page.locator("section").first).to_contain_text("removes sync_threads")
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
