"""Stores into the shared memory of a cluster's blocks by `st.async`, counted in bytes on the receiver's mbarrier.

That takes one trip, where a cluster barrier takes two and also waits for every global store under way. The receiver
calls `init_mbarrier`, all pass a cluster barrier, the senders call `store_async`, and the receiver `wait_for_bytes`.
"""

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute import Pointer

from warpsmith.kernels.ptx import asm, vector_access
from warpsmith.kernels.tracing import Index, at_call_site


@at_call_site
def init_mbarrier(mbar: Pointer, size: Index) -> None:
    """One thread readies it for `size` bytes. A cluster barrier, relaxed or not, must follow."""
    cute.arch.mbarrier_init(mbar, 1)
    expect_bytes(mbar, size)
    cute.arch.mbarrier_init_fence()


@at_call_site
def expect_bytes(mbar: Pointer, size: Index) -> None:
    """One thread's arrival, where the size is not yet known when the mbarrier is initialised."""
    # As PTX, since the DSL cannot see the stores, and would warn that nothing completes these bytes.
    asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [], mbar, Int32(size))


@at_call_site
def store_async(pointer: Pointer, mbar: Pointer, block: Index, values: list[Float32]) -> None:
    """1, 2 or 4 floats into that block of the cluster. Both pointers are to the same places in our own."""
    # `cute.arch.store_async_dsmem` takes only integers, and a pointer whose type proves its alignment.
    addresses = [Int32(cute.arch.map_dsmem_ptr(each, block).toint()) for each in (pointer, mbar)]
    form, sources = vector_access(2, len(values))
    code = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{form}.f32 [$0], {sources}, [$1];"
    asm(code, [], *addresses, *map(Float32, values))


@at_call_site
def arrive_at_peer(mbar: Pointer, block: Index) -> None:
    """At that block's mbarrier. It orders our earlier reads before the `store_async` that may follow there."""
    address = Int32(cute.arch.map_dsmem_ptr(mbar, block).toint())
    asm("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];", [], address)


@at_call_site
def wait_for_bytes(mbar: Pointer, parity: Index = 0) -> None:
    """Returns once all have come. To use an mbarrier again, call `expect_bytes` and wait with the other parity."""
    # `cute.arch.mbarrier_wait` acquires only at the block's scope.
    attempt = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], $1;"
    asm(f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}", [], mbar, parity)
