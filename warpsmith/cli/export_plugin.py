"""`export --format vllm`, which `headline` runs too."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from warpsmith.cli import common
from warpsmith.cli.terminal import Terminal
from warpsmith.errors import InputError, unknown
from warpsmith.evaluators.feedback import UNCHECKED
from warpsmith.evaluators.options import EvaluatorOptions
from warpsmith.export import selection
from warpsmith.export.exporter import Exporter
from warpsmith.export.runtime.deployment import MAX_ROWS, default_rows
from warpsmith.export.runtime.manifest import Manifest
from warpsmith.export.verification import Verifier
from warpsmith.files import require_writable
from warpsmith.serving.draft.plan import Plan


def export_plugin(
    out: Path,
    *,
    run_dirs: Sequence[Path] = (),
    tp: int | None,
    drafts: int | None,
    model_config: Path | None,
    target: Sequence[str],
    backend: str | None = None,
    plan: Plan | None = None,
    rows: str | None = None,
    allow_estimated: bool,
    judging: EvaluatorOptions,
    as_json: bool,
) -> tuple[Path, Manifest]:
    gpu = judging.gpu
    if plan:
        plan.require_fit(tp=tp, drafts=drafts, gpu=gpu and gpu.strip().lower())
        tp, drafts, gpu = tp or plan.tp, plan.drafts, gpu or plan.gpu
    tp, drafts = tp or 8, drafts or 0
    counts = common.whole_numbers("--rows", rows, MAX_ROWS) if rows is not None else tuple(plan.rows) if plan else ()
    require_writable(out)
    contenders, gpu = selection.of_runs(run_dirs, gpu, for_vllm=True)
    names = list(dict.fromkeys(name.lower() for name in target))
    model = selection.model_for(names or [each.target for each in contenders])
    kind, targets = selection.deployment_class(model), [name for name in names if name != model.name]
    if strangers := [name for name in targets if name not in kind.TARGETS]:
        raise InputError(unknown("target", strangers[0], kind.TARGETS))
    contenders = [each for each in contenders if each.target in (targets or kind.TARGETS)]
    if run_dirs and not contenders:
        raise InputError(f"none of the runs is for {' or '.join(names)}")
    config = kind.config_class().from_file(model_config) if model_config else kind.config_class()()
    options = replace(judging, gpu=gpu).resolve()
    card, counts = options.gpu, counts or default_rows(drafts, options.gpu.arch)
    deployment = kind(gpu=card.name, arch=card.arch, sms=card.sms, tp=tp, drafts=drafts, rows=counts, model=config)
    targets, left_out = (targets, "") if contenders or targets else deployment.fitting_targets()
    contenders = contenders or selection.built_in(targets)
    if backend and not (contenders := [each for each in contenders if deployment.runs_under(backend, each.target)]):
        raise InputError(f"vLLM's {backend} backend can run none of these kernels")

    with Terminal(as_json) as terminal:
        if left_out:
            terminal.say(left_out, "yellow")
        exporter = Exporter(model, deployment, Verifier(options, terminal.status, terminal.progress, allow_estimated))
        contenders = selection.completed(contenders, deployment)
        for contender in contenders:
            if plan and not contender.approval:  # an approval is of a kernel with its own tiles
                contender.candidate = plan.tiled(contender.target, contender.candidate)
        wheel, manifest = exporter.export(contenders, out, plan.entry() if plan else None)
    ran = {k.content: [v.ran_on_gpu for v in manifest.variants if v.kernel == k.content] for k in manifest.kernels}
    lines = [
        [k.target, ", ".join(k.buckets), k.origin, k.content[:12], f"{sum(ran[k.content])} of {len(ran[k.content])}"]
        for k in manifest.kernels
    ]
    title = f"{len(manifest.variants)} variants for {deployment.gpu} at TP{tp} passed the gates"
    terminal.table(title, ["target", "rows", "kernel", "hash", "variants run on a GPU"], lines)
    if count := sum(bool(variant.unchecked) for variant in manifest.variants):
        terminal.say(f"{count} of them: {UNCHECKED}", "yellow")
    return wheel, manifest
