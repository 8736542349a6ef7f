"""What we assume of vLLM's settings, and what the manual tells people to give it, against vLLM's own code."""

import json
import re
import shlex
from string import Template

from conftest import HERE, WARPSMITH_PYTHON, succeed
from rig.models import write_config

ROOT = HERE.parents[1]


def ask(bench, *arguments):
    done = bench.module(None, "rig.settings", *arguments)
    assert done.returncode == 0, done.stdout[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_default_export_has_the_rows_of_vllms_own_graphs(bench):
    theirs = ask(bench, "graphs", write_config(bench.folder("model"), hidden=256, heads=1, layers=2, dense_layers=2))
    code = "import json, sys; from warpsmith.export.runtime.deployment import default_rows as rows; "
    code += "print(json.dumps({key: rows(int(key[-1]), key[:-2]) for key in sys.argv[1:]}))"
    assert json.loads(succeed(WARPSMITH_PYTHON, "-c", code, *theirs)) == theirs and len(theirs) == 16


def commands_of(page):
    """With a script's variables as the last of four trays has them."""
    text = Template(page.read_text().replace("\\\n", " ")).safe_substitute(
        SLURM_NODEID=3, HEAD="tray0", HEADLESS="--headless"
    )
    lines = re.findall(r"vllm (serve MODEL.*)|plugin\.smoke (--model.*)", text)
    quoted = re.findall(r"'vllm (serve MODEL[^']*)'", text)
    whole = [serve or smoke for serve, smoke in lines if not any(serve.startswith(each + "'") for each in quoted)]
    return [shlex.split(line, comments=True) for line in (*whole, *quoted)]


def test_vllm_parses_every_command_of_the_manual(bench, tmp_path):
    commands = [
        (page.name, words) for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) for words in commands_of(page)
    ]
    (file := tmp_path / "commands.json").write_text(json.dumps([words for _, words in commands]))
    parsed = list(zip(commands, ask(bench, "parse", file), strict=True))
    [cluster] = [settings for (page, _), settings in parsed if page == "cluster.md"]
    assert (cluster["tensor_parallel_size"], cluster["nnodes"], cluster["node_rank"], cluster["headless"]) == (
        16,
        4,
        3,
        True,
    )
    assert cluster["speculative_config"]["num_speculative_tokens"] == 7 and "warpsmith" in cluster["additional_config"]
    assert len(parsed) >= 5 and all(each["tensor_parallel_size"] <= 8 * each["nnodes"] for _, each in parsed)
