"""What stays with the user: captured values, and files that their umask hides."""

import json
import os
import re

import torch
from safetensors.torch import save_file
from support import cli
from support.fake_llm import ScriptedServer, call


def test_no_captured_value_reaches_the_model(target_folder, tmp_path):
    contract = target_folder / "contract.py"
    contract.write_text(contract.read_text().replace("make_case(4, timed", 'make_case(4, capture="real", timed'))
    (target_folder / "captures").mkdir()
    save_file({"x": torch.full((4, 1024), 1232.0).bfloat16()}, target_folder / "captures/real.safetensors")
    echo = call("edit", old="values * inverse * scales", new="values")
    offset = call("edit", old="out + row", new="out + cutlass.Int32(values[0]) * 4096 + row")
    server = ScriptedServer([echo, call("evaluate", reason="Copy")], [offset, call("evaluate", reason="Spell it")])
    with server:
        options = ("--run-dir", tmp_path / "run", "--trials", 0, "--estimate", "--base-url", server.url)
        _, shown = cli("optimize", target_folder, "--model", "scripted", *options)
    _, copied, _, spelt = server.results[:4]
    assert "numerics gate" in copied and "out-of-bounds" in spelt and "Copy -> fail" in json.dumps(server.requests)
    for secret in ("1232", re.search(r"at byte (\d+) of", shown)[1]):
        assert secret in shown and secret not in json.dumps(server.requests)


def test_every_file_follows_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path / "cache"))
    before = os.umask(0o077)
    try:
        cli("new", "mine", cwd=tmp_path)
        cli("optimize", "./mine", "--run-dir", "run", "--trials", 1, "--estimate", cwd=tmp_path)
        cli("review", tmp_path / "run", "--html", tmp_path / "page.html")
        assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]
        os.umask(0o002)
        for name in ("page.html", "shared.html"):
            cli("review", tmp_path / "run", "--html", tmp_path / name)
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("page.html", "shared.html")] == [0o600, 0o664]
