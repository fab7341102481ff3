"""Prefix routing: finding a conversation again, and when it has to move."""

import random

import pytest

from llmflow.scheduler import affinity
from llmflow.scheduler.affinity import GRAIN, MAX_FORKS, Affinity, Prompt
from tests.scheduler.site import Site


def text(size, seed):
    return random.Random(seed).randbytes(size)


def send(table, prompt, engine, scope="s"):
    match = table.find(Prompt(prompt, scope))
    table.remember(match.marks, engine)
    return match.engine


@pytest.mark.parametrize("opening", [0, 300, 1000, 16_384, 50_001])
def test_conversations_with_one_opening_are_told_apart_at_every_turn(opening):
    table, dice = Affinity(), random.Random(opening)
    histories = {f"engine {n}": text(opening, "system") + dice.randbytes(4 * GRAIN) for n in range(30)}
    for engine, history in histories.items():
        send(table, history, engine)

    for _ in range(12):
        for engine in histories:
            # A closing bracket, or a marker on the last message, is not there at the next turn.
            histories[engine] += dice.randbytes(dice.choice([200, 700, 30_000]))
            assert send(table, histories[engine] + dice.randbytes(40), engine) == engine


def test_a_shared_opening_stops_leading_anywhere_but_a_repeat_does_not():
    table, opening = Affinity(), text(4096, 0)

    found = [send(table, opening + text(1000, n), "e") for n in range(1, MAX_FORKS + 4)]

    assert found == [None, *["e"] * MAX_FORKS, None, None]
    assert {send(table, opening + text(1000, 1), "e") for _ in range(50)} == {"e"}


def test_other_scopes_and_short_prompts_match_nothing():
    table = Affinity()
    send(table, text(5000, 0), "e", scope="A")

    assert send(table, text(5000, 0), "f", scope="B") is None
    assert send(table, text(5000, 0)[:255], "f", scope="A") is None
    assert send(table, b"", "f", scope="A") is None
    assert send(table, text(5000, 0), "f", scope="A") == "e"


def test_the_marks_are_few_and_only_those_in_use_are_kept(monkeypatch):
    monkeypatch.setattr(affinity, "MAX_MARKS", 200)
    table = Affinity()
    assert len(table.find(Prompt(bytes((8 << 20) - 1), "s")).marks) <= 32
    send(table, text(3000, "idle"), "e")
    send(table, text(3000, "busy"), "e")

    for n in range(1000):
        send(table, text(1024, "opening") + text(2000, n), "f")
        assert send(table, text(3000, "busy"), "e") == "e"
        assert sum(map(len, vars(table).values())) <= 3 * 220

    assert send(table, text(3000, "idle"), "f") is None


class Conversing(Site):
    """Two engines of 8 seats. B owns 4 of them, and Z none."""

    def __init__(self):
        super().__init__(capacity=16, models={"m": [0, 1]})
        first = self.say("B")
        self.warm = self.engines.index(first.engine)
        self.cold = 1 - self.warm
        self.end(first)

    def say(self, org):
        self.now += 0.001
        job = self.scheduler.association("m", org, org, "k").job(
            1, 500, False, self.now, prompt=Prompt(text(2000, 0), "s")
        )
        self.note(self.scheduler.submit(job, self.now))
        return job

    def goes_to(self, org):
        return self.engines.index(self.say(org).engine)

    def fill(self, warm, cold):
        jobs = self.ask_many(2 * max(warm, cold), "Z")
        for engine, count in (self.warm, warm), (self.cold, cold):
            for job in [job for job in jobs if job.engine is self.engines[engine]][count:]:
                self.end(job)


@pytest.mark.parametrize("org", ["B", "Z"])
@pytest.mark.parametrize(("in_flight", "stays"), [(0, True), (2, True), (3, False)])
def test_a_conversation_stays_while_its_engine_is_not_far_over_the_mean(org, in_flight, stays):
    site = Conversing()
    site.fill(in_flight, 0)

    assert site.goes_to(org) == (site.warm if stays else site.cold)


@pytest.mark.parametrize(
    ("in_flight", "reading", "stays"),
    [
        (7, {"running": 7}, True),
        (8, {"running": 8}, False),
        (7, {"running": 6, "waiting": 1}, False),
        (7, {"running": 7, "kv_usage": 0.5, "kv_tokens": 1000}, False),
    ],
    ids=["a seat is free", "it may be full", "it has a line", "its cache is short"],
)
def test_an_owner_does_not_risk_a_wait_for_a_warm_cache(in_flight, reading, stays):
    site = Conversing()
    site.fill(in_flight, 6)
    site.read(**reading, engine=site.warm)

    assert site.goes_to("B") == (site.warm if stays else site.cold)


def test_a_borrower_does_not_stand_in_line_beside_a_vacancy():
    site = Conversing()
    site.fill(7, 6)
    site.read(running=6, waiting=1, engine=site.warm)

    assert site.goes_to("Z") == site.cold


def test_a_conversation_that_had_to_move_stays_moved():
    site = Conversing()
    site.set_health(site.warm, well=False)
    site.end(site.say("B"))
    site.set_health(site.warm, well=True)

    assert site.goes_to("B") == site.cold
