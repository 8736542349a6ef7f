"""Messages between ranks over NVLink, in which the data is its own flag (Lamport's protocol, as all-reduces call it).

A mailbox is memory that every rank can write. An empty word holds SENTINEL. The writer stores its data over that, and
the reader polls until no word of it is the sentinel, then re-arms what it has read. Two mailboxes take turns between
calls: no rank can send into this one again before it has heard from everyone in the call between, and so before they
have all re-armed it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Int32, Int64, Numeric
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.helpers import load, pack, scalars
from warpsmith.kernels.ptx import asm, vector_access
from warpsmith.kernels.tracing import Index, at_call_site

SENTINEL = -0x80000000  # -0 as a float


class Mailbox(NamedTuple):
    """The launcher's parameters NAME, NAME_multicast, NAME_peers and rank."""

    own: Pointer
    multicast: Pointer
    peers: Pointer
    rank: Int64


@at_call_site
def mailbox_of(mailbox: Mailbox, rank: Index) -> Pointer:
    """Another rank's. It costs a load."""
    address = load(mailbox.peers + rank, 1)[0]
    return cute.make_ptr(mailbox.own.dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)


@at_call_site
def send(to: Pointer, values: TensorSSA, *, multicast: bool = False) -> None:
    """4, 8 or 16 bytes into a mailbox. A word that would be the sentinel holds -0, and goes as +0."""
    words = [Int32(cutlass.select_(word == SENTINEL, Int32(0), word)) for word in scalars(values.bitcast(Int32))]
    form, sources = vector_access(1, len(words))
    asm(f"{'multimem.' * multicast}st.relaxed.sys.global{form}.f32 [$0], {sources};", [], to, *words)


@at_call_site
def receive(
    first: Pointer, slots: int = 1, pitch: int = 0, dtype: type[Numeric] = BFloat16, words: int = 4
) -> list[TensorSSA]:
    """`poll`, and then `rearm`."""
    found = poll(first, slots, pitch, dtype, words)
    rearm(first, slots, pitch, words)
    return found


@at_call_site
def poll(
    first: Pointer, slots: int = 1, pitch: int = 0, dtype: type[Numeric] = BFloat16, words: int = 4
) -> list[TensorSSA]:
    """Reads `words` words in each of `slots` slots, `pitch` elements apart, until all have come."""
    places = [f"[${words * slots}+{slot * pitch * first.dtype.width // 8}]" for slot in range(slots)]
    return _poll([first], places, words, dtype)


@at_call_site
def rearm(first: Pointer, slots: int = 1, pitch: int = 0, words: int = 4) -> None:
    """Empties what `poll` has read. An SM's stores leave in order, so urgent ones should go before these."""
    form, empty = (f".v{words}", "{" + ", ".join(["$1"] * words) + "}") if words > 1 else ("", "$1")
    offsets = (slot * pitch * first.dtype.width // 8 for slot in range(slots))
    asm("".join(f"st.relaxed.sys.global{form}.b32 [$0+{at}], {empty};" for at in offsets), [], first, SENTINEL)


@at_call_site
def peek(pointers: Sequence[Pointer]) -> list[TensorSSA]:
    """Polls 16 bytes at each pointer until all have come, and leaves them there for other readers."""
    places = [f"[${4 * len(pointers) + i}]" for i in range(len(pointers))]
    return _poll(pointers, places, 4, pointers[0].dtype)


@at_call_site
def wait_for_count(counter: Pointer, least: int) -> None:
    """Polls a counter in global memory, and acquires what was released to it on this GPU."""
    attempt = "ld.acquire.gpu.global.s32 seen, [$0]; setp.lt.s32 again, seen, $1;"
    asm(f"{{ .reg .b32 seen; .reg .pred again; POLL: {attempt} @again bra POLL; }}", [], counter, least)


def _poll(pointers: Sequence[Pointer], places: list[str], words: int, dtype: type[Numeric]) -> list[TensorSSA]:
    count, forms = words * len(places), [vector_access(words * i, words) for i in range(len(places))]
    loads = "".join(
        f"ld.relaxed.sys.global{form}.b32 {to}, {at};" for (form, to), at in zip(forms, places, strict=True)
    )
    # The sentinel is the least integer, so one minimum finds it among all the words. Each chain starts from the last
    # word, or ptxas may wait for the first loads before it has issued the others.
    chains = min(4, count)
    least = "".join(f"min.s32 least{i}, ${i}, ${count - 1};" for i in range(chains))
    least += "".join(f"min.s32 least{i % chains}, least{i % chains}, ${i};" for i in range(chains, count - 1))
    least += "".join(f"min.s32 least0, least0, least{i};" for i in range(1, chains))
    code = f".reg .b32 least<{chains}>; .reg .pred again; POLL: {loads} {least}"
    found = asm(f"{{ {code} setp.eq.b32 again, least0, {SENTINEL}; @again bra POLL; }}", [Int32] * count, *pointers)
    return [pack(found[i : i + words]).bitcast(dtype) for i in range(0, count, words)]
