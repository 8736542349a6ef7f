"""The plugin's launch path, through the driver double."""

from types import SimpleNamespace

import torch
from support import fake_cuda, row_norm

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.workload import Workload
from warpsmith.device.driver import Device
from warpsmith.device.executor import Rotation
from warpsmith.export.runtime.card import Card


def test_a_bundle_is_launched_on_the_addresses_of_tensors(evaluator, monkeypatch):
    fake_cuda.install(monkeypatch.setattr)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=7))
    monkeypatch.setattr(Card, "arch", lambda _: "sm_103a")
    case = evaluator.contract.cases[0]
    bundle = Bundle.from_bytes(evaluator.bundle(row_norm(), case).to_bytes())
    memory = Rotation(Device(), Workload(evaluator.contract, case, seed=0), 1)
    memory.begin_epoch()
    tensors = {name: SimpleNamespace(data_ptr=memory.symbols(0)[name].__int__) for name in memory.workload.buffers}
    card = Card()
    card.load(bundle)
    card.launch(bundle, tensors, case.scalars)
    assert memory.problem_in(0) is None
