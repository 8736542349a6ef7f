"""How much memory the workers may take, and when they give it back."""

import os
import threading
from types import SimpleNamespace

import pytest

from warpsmith.evaluators import heap, memory

GB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(total, limit):
        (tmp_path / "limit").write_text(f"{limit}\n")
        monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "absent", tmp_path / "limit"])
        monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=total))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
        memory.is_ample.cache_clear()

    yield make
    memory.is_ample.cache_clear()


@pytest.mark.parametrize(
    ("total", "limit", "together"), [(24 * GB, "max", True), (16 * GB, "max", False), (512 * GB, 8 * GB, False)]
)
def test_large_cases_run_side_by_side_only_where_they_fit(machine, total, limit, together):
    machine(total, limit)
    slots, large = memory.WorkerSlots(2), (SimpleNamespace(moved_bytes=lambda _: GB), SimpleNamespace(ranks=16))
    entered = threading.Event()

    def second():
        with slots.taken_for(*large):
            entered.set()

    with slots.taken_for(*large):
        threading.Thread(target=second).start()
        assert entered.wait(10 if together else 0.2) == together
    assert entered.wait(10)


def test_a_worker_keeps_its_heap_between_jobs_and_gives_it_back_when_idle(monkeypatch):
    trimmed = threading.Event()
    monkeypatch.setattr(heap, "trim", lambda wholly: wholly and trimmed.set())
    monkeypatch.setattr(heap, "_IDLE_S", 0.5)
    with heap.kept_for_next_job():
        pass
    with heap.kept_for_next_job():
        assert not trimmed.wait(1)
    assert trimmed.wait(10)
