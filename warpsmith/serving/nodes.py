"""The nodes that one tensor-parallel server spans, and the commands that start a kit's ranks or vLLM on them."""

import os
import shlex
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.files import write_atomically

SRUN = "srun --nodes {nodes} --ntasks {nodes} --ntasks-per-node 1 --cpu-bind none --kill-on-bad-exit"
_ON_A_NODE = """# Runs its arguments, which are a `vllm serve`, as this node's part of the server.
export PYTHONPATH={site}${{PYTHONPATH:+:$PYTHONPATH}}
[ {count} = 1 ] && exec "$@"
node=${{OMPI_COMM_WORLD_RANK:-${{SLURM_NODEID:?the launcher must give each node its number}}}}
[ "$node" = 0 ] && exec "$@" --node-rank 0
exec "$@" --node-rank "$node" --headless
"""


@dataclass(frozen=True)
class Nodes:
    """This machine is the first of them."""

    count: int
    launcher: str
    """Starts what follows it once on each of {nodes} nodes."""
    head: str
    """The name by which the others reach this machine."""

    @classmethod
    def holding(cls, ranks: int, gpus: int, launcher: str | None, head: str | None) -> "Nodes":
        """Each has `gpus` GPUs."""
        count = -(-ranks // gpus)
        needs = f"TP{ranks} needs {count} nodes of {gpus} GPUs"
        if count > 1 and ranks % gpus:
            raise InputError(f"{ranks} ranks do not fill whole nodes of {gpus} GPUs")
        if count > 1 and launcher is None:
            if int(os.environ.get("SLURM_JOB_NUM_NODES", 0)) < count:
                raise InputError(f"{needs}. Run this in a Slurm allocation of that many, or give --launcher")
            if os.environ.get("SLURM_NODEID", "0") != "0":
                raise InputError("run this once, on the allocation's first node, as sbatch does")
        nodes = cls(count, SRUN if launcher is None else launcher, head or socket.gethostname())
        if count > 1 and not shutil.which(program := next(iter(nodes._on_each), "")):
            raise InputError(f"{needs}, and there is no program {program!r} to start them; check --launcher")
        return nodes

    def torchrun(self) -> str:
        """A value for $WARPSMITH_TORCHRUN."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = f"--rdzv-backend c10d --rdzv-endpoint {self.head}:{probe.getsockname()[1]}"
        torchrun = f"{shlex.quote(sys.executable)} -m torch.distributed.run"
        return f"{self.launcher} {torchrun} --nnodes {{nodes}} --nproc-per-node {{per_node}} {meeting}"

    def serve_line(self, serve: Sequence[str], site: Path, script: Path) -> str:
        """For a shell: `serve` on every node, with the packages in `site`. It writes `script`, which all must see."""
        write_atomically(script, _ON_A_NODE.format(site=shlex.quote(str(site)), count=self.count))
        if self.count == 1:
            return shlex.join(["sh", str(script), *serve])
        spanning = ["--nnodes", str(self.count), "--master-addr", self.head]
        return shlex.join([*self._on_each, "sh", str(script), *serve, *spanning])

    @property
    def _on_each(self) -> list[str]:
        try:
            return shlex.split(self.launcher.replace("{nodes}", str(self.count)))
        except ValueError as error:
            raise InputError(f"cannot read --launcher: {error}") from None
