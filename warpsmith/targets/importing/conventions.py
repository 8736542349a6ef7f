"""What the ecosystem's names mean, where a definition says no more than the name. Each result is Python source."""

import re
from collections.abc import Collection, Iterable, Mapping

from warpsmith.targets.importing.formats import Argument, Problem

CACHE_AXIS = r"num_pages|num_blocks|pool_size|num_slots|max_seq_len|max_position\w*"
LONG_AXIS = r"kv_len|total_kv?|num_kv_indices|max_pages\w*|context_len\w*"
OFFSETS = r"\w*indptr|cu_seq_?lens\w*"
DESTINATION = r"out|output"
_AXES = {
    "one|beam_width|kv_pad_dim|scale_size": ["1"],
    r"(\w+)_plus_(\d+)": [r"\1 + \2"],
    r"(\w+)_mul_(\d+)": [r"\1 * \2"],
    r"(\w+)_div_(\w+)": [r"\1 // \2"],
    r"(\w+)_div_block(?:_size)?": [r"\1 // 128"],
}
"""These hold wherever the name occurs."""
_STRUCTURE = {
    "page_size": ["16"],
    "block_size|no_rope_dim": ["128"],
    "num_kv_heads": ["1"],
    "head_dim": ["no_rope_dim + rope_dim"],
    "head_dim_qk": ["head_dim_ckv + 64"],
    "intermediate_size": ["gemm1_out_size // 2"],
    "num_experts": ["num_local_experts"],
    "num_tokens": ["batch_size"],
}
"""Sizes of the model that some definitions leave open. They are guesses, which a workload overrides."""
_FLOATS = {
    r"eps|epsilon|\w+_eps": (1e-6, 1e-7, 1e-4),
    "top_p": (0.9, 0.1, 1.0),
    "min_p": (0.1, 0.01, 0.5),
    "temperature": (0.7, 0.25, 2.0),
    "rope_theta": (1e4, 1e4, 1e6),
}
_WHOLE = {"top_k": "ws.Scalar(50, 1, 256)", r"\w*_offset": "0"}


def _first(table: Mapping[str, list[str]], name: str, known: Collection[str]) -> str | None:
    found = (
        match.expand(each) for key, options in table.items() if (match := re.fullmatch(key, name)) for each in options
    )
    return next((each for each in found if set(re.findall(r"[A-Za-z_]\w*", each)) <= set(known)), None)


def named(pattern: str, names: Iterable[object]) -> str | None:
    return next((name for name in map(str, names) if re.fullmatch(pattern, name)), None)


def derived_axis(name: str, axes: Collection[str]) -> str | None:
    return _first(_AXES, name, axes)


def guessed_axis(name: str, problem: Problem, axes: Collection[str]) -> str | None:
    scales = next((key for key, each in problem.inputs.items() if each.shape == [name] and each.dtype == "uint8"), "")
    operand = scales and named(rf"(?i){scales.partition('_')[0]}(_fp4)?", problem.inputs)
    if operand and re.search("scale|_sf", scales) and (shape := problem.inputs[operand].shape):
        return _swizzled_scales([*map(str, shape)], packed=problem.inputs[operand].dtype == "uint8")
    return _first(_STRUCTURE, name, axes)


def _swizzled_scales(shape: list[str], packed: bool) -> str:
    """Block scales in tiles of 128 rows by 4 blocks. A block is 32 FP8 values, or 16 FP4 values."""
    depth = named("K", shape) or shape[-1]
    *batch, rows = (each for each in shape if each != depth)
    if packed:
        batch, rows = [], " * ".join([*batch, rows])
    return " * ".join([*batch, f"(({rows} + 127) // 128 * 128)", f"(({depth} // {8 if packed else 32} + 3) // 4 * 4)"])


def float_scalar(name: str, axes: Mapping[str, int], default: object) -> tuple[float, float, float] | None:
    """Its usual value, and its range. `axes` are the constant ones."""
    if found := next((values for key, values in _FLOATS.items() if re.fullmatch(key, name)), None):
        return found
    head = named(r"head_dim(_qk|_ckv)?|head_size", axes)
    if head and re.fullmatch(r"scale|sm_scale|softmax_scale|scale_softmax|bmm1_scale", name):
        usual = float(f"{axes[head] ** -0.5:.6g}")
        return usual, float(f"{usual / 2:.2g}"), float(f"{usual * 2:.2g}")
    return (1.0, 0.25, 4.0) if "scal" in name and default in (..., 1) else None


def whole_scalar(name: str) -> str | None:
    return next((source for key, source in _WHOLE.items() if re.fullmatch(key, name)), None)


def dtype_of(name: str, problem: Problem) -> str:
    """For one that the dump gives as unknown."""
    if (output := problem.outputs.get(name)) and output.dtype != "unknown":
        return output.dtype
    if re.fullmatch(rf"{OFFSETS}|\w*indices|\w*_ids|\w*_lens?", name):
        return "int32"
    if name == "mask":
        return "bool"
    floats = (
        each.dtype
        for each in (problem.outputs if "cache" in name else problem.inputs).values()
        if "float" in each.dtype
    )
    return "float32" if re.search(r"state|_log|bias|scale|top_p", name) else next(floats, "float32")


def float_values(name: str, argument: Argument, problem: Problem) -> str | None:
    if name.endswith("probs"):
        return "ws.Probabilities()"
    if name in ("top_p", "min_p"):
        return "ws.Between({1}, {2}, usual={0})".format(*_FLOATS[name])
    if re.search(r"scale|_sf$|alpha$|limit$", name):
        return "ws.Between(0.5, 2.0)"
    if name == "k" and problem.op_type in ("gdn", "kda") and argument.shape:  # a longer key makes the state diverge
        return f"ws.Normal('{argument.shape[-1]} ** -0.5', spread=1)"
    # Outliers saturate a sigmoid or a softmax, and then no order of the scores is the right one.
    selects = re.search(r"\b(topk|sort|argsort)\(", problem.reference or "") and re.search("scores|logits", name)
    return "ws.Normal(outliers=1)" if selects and re.search("sigmoid|softmax|exp", problem.reference or "") else None


def integer_values(name: str, argument: Argument, problem: Problem, caches: Collection[str], total: str) -> str | None:
    """None if nothing says which are valid. `total` is where it would end if it were an index pointer."""
    inputs, axes = problem.inputs, problem.axes
    pages, table = named(r"num_pages|num_blocks|pool_size|num_slots", caches), named(r"max_seq_len|max_pos\w+", caches)
    if re.fullmatch(OFFSETS, name):
        return f"ws.Offsets({total!r})"
    if pages and re.fullmatch(r"\w*(kv|page|state|cache|slot)_indices|(block|page)_tables?", name):
        return f"ws.Into({pages!r})"
    if (
        {"kv_indptr", "batch_indices"} <= inputs.keys()
        and "page_size" in axes
        and name in ("batch_indices", "positions")
    ):
        return (
            "ws.Positions('batch_indices', 'kv_indptr', 'page_size')"
            if name == "positions"
            else "ws.Requests('kv_indptr', 'page_size')"
        )
    if re.fullmatch(r"pos_ids|positions|position_ids", name):
        return f"ws.Into({table!r})" if table else "ws.Between(0, 131071)"
    if name == "seq_lens" and (width := named(r"max_pages\w*", axes)) and "page_size" in axes:
        return f"ws.Between(1, '{width} * page_size', usual='{width} * page_size')"
    if name == "topk_ids" and "num_experts" in axes:
        return f"ws.Routes('num_experts'{', packed=True' * ('pack' in (argument.description or '').lower())})"
    ranges = {
        "offsets": ("0, 4095", None),
        "top_k": ("1, 256, usual=50", None),
        r"\w*last_page_len": ("1, 'page_size'", "page_size"),
        r"\w*token_ids": ("0, 'vocab_size - 1'", "vocab_size"),
        "q2k_indices": ("-1, '(total_k - 1) // 128'", "total_k"),
    }
    if found := [bounds for key, (bounds, axis) in ranges.items() if re.fullmatch(key, name) and axis in (None, *axes)]:
        return f"ws.Between({found[0]})"
    if argument.dtype == "uint8" and re.search("scale|_sf", name):  # moderate both as E8M0 and as E4M3
        return "ws.Between(120, 126)"
    is_data = argument.dtype in ("uint8", "int8", "bool") or "pack" in (argument.description or "").lower()
    return "ws.Bits()" if is_data or name in problem.outputs else None
