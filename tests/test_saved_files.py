"""Files as people save them give the same result, or a message with the file, the line and the cause."""

import json
import re

import pytest

from warpsmith.billing import PRICE_FILE, read_prices
from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.models.kimi_k3.config import K3Config
from warpsmith.serving.ab.scrape import parse_scrape
from warpsmith.serving.ab.traffic import read_prompts, read_trace
from warpsmith.targets.space import parse_space
from warpsmith.targets.target import find_target
from warpsmith.targets.tuned import checked

LINEAR = {"num_heads": 8, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
CONFIG = {"hidden_size": 7168, "num_hidden_layers": 1, "attn_res_block_size": 12, "rms_norm_eps": 1e-5}
COUNTERS = {"drafts_total": 100, "draft_tokens_total": 100, 'accepted_tokens_per_pos_total{position="0"}': 80}
SPACE = parse_space(
    "parameters = {warps = {values = [2, 4], default = 2}, early = {values = [false, true], default = false}}", "", []
)
FILES = {
    "space.toml": (lambda path: parse_space(read_text(path), "", []), find_target("attn_res").candidate().space),
    "tuned.json": (
        lambda path: repr(checked(read_text(path), str(path), SPACE)),
        '{\n"gb300": {\n"2-8": {"config": {\n"warps": 4, "early": true}}}}',
    ),
    "prices.toml": (read_prices, read_text(PRICE_FILE)),
    "config.json": (K3Config.from_file, json.dumps(CONFIG | {"linear_attn_config": LINEAR}, indent=1)),
    "trace.jsonl": (read_trace, '{"turns": [{"input_tokens": 20, "output_tokens": 300}]}\n' * 2),
    "prompts.jsonl": (read_prompts, '{"prompt": "Café?"}\n{"messages": [{"role": "user", "content": "hi"}]}\n'),
    "prompts.txt": (read_prompts, "Café?\nTea?\n"),
    "scrape.txt": (
        lambda path: parse_scrape(read_text(path), str(path)),
        "".join(f"vllm:spec_decode_num_{name} {value}\n" for name, value in COUNTERS.items()),
    ),
}


@pytest.fixture
def read(tmp_path):
    (folder := tmp_path / "mes données é").mkdir()

    def saved(name, old="", new="", encoding="utf-8"):
        reader, text = FILES[name]
        assert old in text
        (folder / name).write_bytes(text.replace(old, new).encode(encoding))
        return reader(folder / name)

    return saved


@pytest.mark.parametrize("name", FILES)
def test_marks_line_ends_and_blank_lines(read, name):
    assert read(name, "\n", "\r\n\r\n", "utf-8-sig") == read(name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])  # only the first has a byte-order mark
def test_utf_16_is_refused_with_the_remedy(read, name, encoding):
    with pytest.raises(InputError, match=re.escape(f"{name}:1: not UTF-8 text; save the file as UTF-8")):
        read(name, encoding=encoding)


@pytest.mark.parametrize(
    "change",
    [
        ("tuned.json", "gb300", "GB300"),
        ("tuned.json", "4,", '"4",'),
        ("tuned.json", "4,", "4.0,"),
        ("tuned.json", "true", '"True"'),
        ("prices.toml", "kimi-k3", "Kimi-K3"),
        ("prompts.jsonl", '"user"', '"User"'),
        ("trace.jsonl", "300", "300.0"),
    ],
)
def test_other_spellings(read, change):
    assert read(*change) == read(change[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("tuned.json", "gb300", "gb3000"), "tuned.json:2: unknown GPU 'gb3000'; did you mean 'gb300'"),
        (("tuned.json", "2-8", "2-9"), "tuned.json:3: unknown row bucket '2-9'; did you mean '2-8'"),
        (("tuned.json", "4,", "NaN,"), "tuned.json:4: warps is NaN, and space.toml allows [2, 4]"),
        (("tuned.json", "4,", "null,"), "tuned.json:4: warps is null"),
        (("tuned.json", "4,", "4.5,"), "tuned.json:4: warps is 4.5"),
        (("tuned.json", "true", "1"), "tuned.json:4: early is 1"),
        (("tuned.json", "warps", "Warp"), "tuned.json:4: unknown parameter 'Warp'; did you mean 'warps'"),
        (("tuned.json", "early", "warps"), "'warps' is given twice"),
        (("prices.toml", "output = 15", "OUTPUT = 15"), "prices.toml:13: unknown key 'OUTPUT'; did you mean 'output'"),
        (("prices.toml", "= 3.00", '= "3,00"'), "prices.toml:9: apis.kimi-k3.input: Input should be a valid number"),
        (("prices.toml", "input = 3", "input =\xa03"), r"(at line 9, column 8): 'input =\xa03.00'"),
        (("prompts.jsonl", '"user"', '"usr"'), "prompts.jsonl:2: unknown role 'usr'; did you mean 'user'"),
        (("prompts.txt", "", "", "latin-1"), "prompts.txt:1: not UTF-8"),
        (("prompts.txt", "Café?\nTea", "Tea?\nCafé", "latin-1"), "prompts.txt:2: not UTF-8"),
        (("trace.jsonl", "300", "300.5"), "trace.jsonl:1: turns.output_tokens: Input should be a valid integer"),
        (("config.json", "-5.0", "NaN"), "config.json: gate_lower_bound is nan (line 10)"),
    ],
)
def test_a_mistake_is_named(read, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(*change)
