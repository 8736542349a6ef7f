import subprocess
import sys

from support import cli


def states(result):
    return {check["name"]: check["state"] for check in result["checks"]}


def test_a_machine_that_is_ready():
    result, shown = cli("doctor")
    assert result["ready"] and states(result)["A small kernel"] == "ok" and states(result)["vLLM"] == "optional"
    assert all(check["remedy"] for check in result["checks"] if check["state"] != "ok")
    assert "OPENAI_API_KEY is set" in shown and "dummy-key" not in shown


def test_without_git(monkeypatch):
    monkeypatch.setenv("PATH", "")
    result, shown = cli("doctor", status=1)
    assert states(result)["git"] == "missing" and "A small kernel" not in states(result) and "Install it" in shown


def test_another_system(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    result, shown = cli("doctor", status=1)
    assert states(result)["System"] == "missing" and "needs Linux" in shown and "CuTe DSL" not in states(result)
    assert "needs Linux" in cli("evaluate", "attn_res", status=2)[0]["error"]


def test_help_loads_nothing_heavy():
    code = "import sys, warpsmith.cli.app; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in loaded and not {"torch", "numpy", "pydantic", "cutlass", "optuna", "openai", "git"} & set(loaded)
