"""Uses the operator of examples/silu_quant as a server would. It needs only torch, a GPU and the exported wheel."""

import torch
import warpsmith_ops


def check(x, eps, results):
    gate, up = x.double().chunk(2, dim=-1)
    exact = (torch.nn.functional.silu(gate) * up).unflatten(-1, (-1, 128))
    quantized, scales = results
    torch.testing.assert_close(scales.double(), exact.abs().amax(-1).clamp(min=eps) / 448, rtol=1e-5, atol=0)
    wanted = (exact / scales[..., None]).flatten(-2)
    torch.testing.assert_close(quantized.double(), wanted, rtol=2**-4 + 1e-4, atol=2**-9)


def rows(count):
    return torch.randn(count, 8192, dtype=torch.bfloat16, device="cuda")


operator = torch.ops.warpsmith_ops.silu_quant
assert operator is warpsmith_ops.silu_quant

x, graph = rows(37), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):  # its first call, so the cubin is loaded during the capture
    results = operator(x * 2, 1e-6)
for _ in range(3):
    x.copy_(rows(37))
    graph.replay()
    check(x * 2, 1e-6, results)

for count in (1, 2, 8, 9, 64, 65, 255, 256):
    check(x := rows(count), 1e-5, operator(x, 1e-5))
with torch.cuda.stream(torch.cuda.Stream()):
    check(x := rows(5), 1e-6, operator(x, 1e-6))

for options in ({"dynamic": True}, {"mode": "reduce-overhead"}):
    compiled = torch.compile(lambda x: operator(x + 1, 1e-6), fullgraph=True, **options)
    for count in (3, 100, 3, 3):
        check((x := rows(count)) + 1, 1e-6, compiled(x))

print(torch.library.opcheck(operator.default, (rows(4), 1e-6)))
try:
    operator(rows(257), 1e-6)
except ValueError as error:
    print(error)
else:
    raise AssertionError("257 rows were never checked")
