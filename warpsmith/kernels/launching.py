"""The options of a launch that overlaps its neighbours in the stream."""

from cuda.bindings.driver import CUstream


def overlapped(grid: tuple[int, int, int], threads: int, stream: CUstream, cluster: int = 1) -> dict[str, object]:
    """For `.launch`: under PDL, with clusters along x.

    It asks for the full carveout. An SM keeps its carveout until it is idle, so a smaller one would shut out the next
    launch's blocks, which fetch their weights while this one runs.
    """
    shape = {"grid": grid, "block": (threads, 1, 1), "cluster": (cluster, 1, 1) if cluster > 1 else None}
    return {**shape, "stream": stream, "use_pdl": True, "preferred_smem_carveout": 100}
