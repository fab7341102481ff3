"""What a replica's scheduler believes, where others act at the same time as it does."""

from unittest.mock import Mock

import pytest

from llmflow.scheduler.concurrency import COOLDOWN_SECONDS
from llmflow.scheduler.estimator import RACE_SECONDS
from llmflow.scheduler.fairshare import BORROWING
from llmflow.scheduler.job import SchedulerListener
from llmflow.scheduler.replication import Replication
from tests.scheduler.site import Site


@pytest.fixture
def site():
    """An engine of four slots has been seen full. It now runs A's three seats, and B's is vacant."""
    site = Site()
    site.listener = Mock(spec=SchedulerListener)
    site.replication = Replication(site.scheduler, site.listener)
    site.read(0)
    site.ask_many(3, "A")
    owners = site.ask_many(2, "B")
    site.read(4, waiting=1)
    site.read(4, waiting=1)
    for job in reversed(owners):
        site.end(job)
    return site


def remote_borrower(site, priority=BORROWING):
    job = site.scheduler.association("m", "A", "A", "k").job(1, 10, False, site.now)
    site.replication.adopt(job, seats=1)
    site.replication.place(
        job,
        site.engines[0],
        site.now,
        priority=priority,
        guaranteed=False,
        within_share=False,
        sent_at=site.now,
    )
    return job


@pytest.mark.parametrize(("later", "reclaimed"), [(0.01, True), (2 * RACE_SECONDS, False)])
def test_a_borrower_that_may_have_overtaken_an_owner_is_reclaimed(site, later, reclaimed):
    site.ask("B")
    site.now += later
    borrower = remote_borrower(site)

    site.read(4, waiting=1, after=0.6)

    assert [call.args[0] for call in site.listener.reclaimed.call_args_list] == [borrower] * reclaimed
    assert not site.recalled  # it is for its own replica to close


@pytest.mark.parametrize(("later", "reclaimed"), [(0.01, True), (2 * RACE_SECONDS, False)])
def test_a_borrower_may_also_overtake_an_owner_to_a_slot_that_a_reading_hid(site, later, reclaimed):
    site.ask("B")
    site.read(3, waiting=1, after=0)
    site.read(3, waiting=1, after=0)
    site.now += later
    borrower = remote_borrower(site)

    site.read(4, waiting=1, after=0.6)

    assert [call.args[0] for call in site.listener.reclaimed.call_args_list] == [borrower] * reclaimed


def test_an_owner_that_a_reading_missed_is_put_back_in_the_line(site):
    remote_borrower(site)
    owner = site.ask("B")
    site.read(4, after=0.001)
    assert not owner.dispatch.waiting_in_engine

    site.replication.sending(owner, site.now)

    assert owner.dispatch.waiting_in_engine


def test_surplus_borrowers_are_called_back_although_another_replicas_is_last_in_the_queue(site):
    """The other replica may see this replica's borrowers last, and the queue would then never shorten."""
    site.read(3, after=COOLDOWN_SECONDS)
    site.engines[0].concurrency.limit = 20
    ours = site.ask_many(12, "Z")
    remote_borrower(site, ours[-1].priority)
    site.read(4, waiting=12, after=1)

    assert [job for job in ours if job.engine] == ours[:5]  # One runs, and four are twice the needed queue.


def test_a_recall_spares_what_has_become_safe(site):
    borrower = site.ask("A")
    site.scheduler.output(borrower, site.now)

    assert (
        site.replication.reclaim(borrower, site.now) == site.replication.reclaim(site.sent[0], site.now) == []
    )
