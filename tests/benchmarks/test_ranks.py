"""The benchmark of ranks builds the gateway's poller by itself, so a change of the poller can break it."""

from dataclasses import replace

from benchmarks.cases import ranks
from benchmarks.cases.simulated import ENGINE


def test_an_owner_starts_within_a_second_behind_four_ranks(monkeypatch):
    monkeypatch.setattr(ranks, "BURSTS", ranks.BURSTS[:1])
    monkeypatch.setattr(ranks, "END", 70)

    outcome = ranks.measure(1, 4, replace(ENGINE, slots=64), seed=1)

    assert outcome.wait < 1
    assert outcome.closes > 0
