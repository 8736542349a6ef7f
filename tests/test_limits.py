"""Past each limit of docs/limits.md, the refusal says which one."""

import io
import zipfile
from dataclasses import replace

import pytest
from support import cli, row_norm
from support.ptx import Bench, bundle, wrap

from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.format import MAX_PTX_BYTES, Bundle, BundleError
from warpsmith.errors import CandidateError
from warpsmith.evaluators.timing.tape import Untimeable, tape_of


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("import cutlass\n", "import cutlass\n" + "# long\n" * 40_000), "larger than 256 KB"),
        (("grid=(cfg.rows, 1, 1)", "grid=(1 << 20, 4, 1)"), "the size of the grid is 4194304"),
        (("    row_norm(x,", "    for _ in range(300):\n      row_norm(x,"), "launches"),
    ],
    ids=["source", "grid", "launches"],
)
def test_a_kernel(evaluator, edit, message):
    failure = evaluator.evaluate(row_norm(edit)).failure
    assert (failure.outcome, failure.gate) == ("fail", "compile") and message in failure.problem


def test_ptx_size():
    large = wrap("") + " " * MAX_PTX_BYTES
    with pytest.raises(CandidateError, match="over the limit of 8"):
        assemble(large, bundle("").launches, "sm_103a")
    with pytest.raises(BundleError, match=r"the size of code\.ptx"):
        Bundle.from_bytes(replace(bundle(""), ptx=large).to_bytes())


def test_a_zip_that_understates_its_size():
    data = io.BytesIO(replace(bundle(""), ptx=" " * 4 * MAX_PTX_BYTES).to_bytes())
    with zipfile.ZipFile(data) as archive:
        size = archive.getinfo("code.ptx").file_size.to_bytes(4, "little")
    with pytest.raises(BundleError, match="not a whole bundle"):
        Bundle.from_bytes(data.getvalue().replace(size, (100).to_bytes(4, "little")))


def test_the_buffers_of_a_case(target_folder):
    contract = target_folder / "contract.py"
    contract.write_text(contract.read_text().replace("WIDTH = 1024", "WIDTH = 1 << 32"))
    assert "take 112 GB, and the limit is 32 GB" in cli("evaluate", target_folder, status=2)[0]["error"]


def test_the_state_of_resident_threads():
    body = ".local .align 4 .b8 big[65536]; mov.u64 %d0, big; st.local.u32 [%d0], %t;"
    [finding] = Bench().launch(body, threads=1024, blocks=1000).run().findings
    assert finding.severity == "incomplete" and "more than 4096 MB" in finding.message


def test_the_emulators_memory():
    body = "mad.lo.u32 %r0, %cta, 256, %t; mad.wide.u32 %d0, %r0, 4, %a; st.global.u8 [%d0], %t;"
    [finding] = Bench(words=1 << 24, memory_budget=64 << 20).launch(body, threads=256, blocks=1 << 16).run().findings
    assert (finding.kind, finding.severity) == ("budget", "incomplete") and "more than 64 MB" in finding.message


def test_instructions_and_trace_length():
    loop = "mov.u32 %r0, 0; L: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 200000; @%p0 bra L;"
    assert "instruction budget" in Bench(budget=100_000).launch(loop).run().findings[0].message
    traced = Bench(trace=True, budget=10**9).launch(loop, threads=1024, blocks=11).run()
    with pytest.raises(Untimeable, match="67,108,864"):
        tape_of(traced.machine)
