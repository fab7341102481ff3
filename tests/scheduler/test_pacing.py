"""How `prefill_rate` limits the prompts that share an owner's engine."""

from llmflow.scheduler.affinity import Prompt
from tests.scheduler.site import Site

RATE = 1000


def paced_site(engines=1):
    return Site(capacity=40, models={"m": range(engines)}, prefill_rate=RATE).without_gauges()


def wait(site, seconds):
    for _ in range(round(seconds / 0.25)):
        site.now += 0.25
        for engine in site.engines:
            site.note(site.scheduler.tick(engine, site.now))


def sent_tokens(jobs):
    return sum(job.prompt_tokens for job in jobs if job.engine)


def test_others_prompts_keep_to_the_rate_for_as_long_as_an_owner_runs():
    site = paced_site()
    owner, jobs = site.ask("B"), site.ask_many(100, "Z", prompt=300)
    wait(site, 10)
    assert 10 * RATE <= sent_tokens(jobs) <= 11 * RATE

    site.end(owner)
    wait(site, 0.25)
    assert sent_tokens(jobs) == 30_000


def test_an_organisation_is_not_paced_for_its_own_sake_or_for_a_borrowers():
    site = paced_site()
    site.ask("Z")
    assert sent_tokens(site.ask_many(50, "B", prompt=1000)) == 50_000


def test_a_paced_organisation_holds_up_no_other():
    site = paced_site()
    site.ask_many(10, "B")
    _, held = site.ask("Z", prompt=5000), site.ask("A", 31)
    assert (held.engine, site.ask("B").engine) == (None, site.engines[0])


def test_a_guaranteed_request_is_never_held_back_and_its_backlog_is_bounded():
    site = paced_site()
    site.ask("B")
    guaranteed, borrower = site.ask_many(5, "A", prompt=100_000), site.ask("Z")
    assert (sent_tokens(guaranteed), borrower.engine) == (500_000, None)
    wait(site, 10)
    assert borrower.engine is not None


def test_an_owner_gathers_on_one_engine_which_others_then_avoid():
    site = paced_site(engines=4)
    site.ask("Z")
    [home] = {job.engine for job in site.ask_many(8, "B")}

    others = site.ask_many(30, "A", prompt=1000) + site.ask_many(30, "Z", prompt=1000)
    assert sum(job.engine is home for job in others) <= 1


def test_an_owner_spreads_out_if_it_is_alone_or_its_prompts_are_long():
    assert len({job.engine for job in paced_site(engines=4).ask_many(8, "B")}) == 4
    site = paced_site(engines=4)
    site.ask("Z")
    assert len({job.engine for job in site.ask_many(8, "B", prompt=1000)}) == 4


def test_the_part_of_a_prompt_that_the_engine_has_cached_does_not_count():
    site = paced_site()
    history = bytes(range(256)) * 256

    def ask(text):
        prompt = Prompt(text, "scope")
        job = site.scheduler.association("m", "Z", "Z", "k").job(
            1, len(text) // 4, False, site.now, prompt=prompt
        )
        site.note(site.scheduler.submit(job, site.now))

    ask(history)
    site.ask("B")
    ask(history + b"x" * 400)
    assert site.ask("Z").engine is not None
    ask(history[::-1])
    assert site.ask("Z").engine is None


def test_a_queue_behind_the_plugins_prefill_limit_does_not_drive_others_onto_an_owners_engine():
    site = Site(capacity=40, models={"m": [0, 1]}, prefill_rate=RATE)
    home, other = site.engines
    assert site.ask("B").engine is home
    assert [site.ask("Z", prompt=5000).engine for _ in range(5)].count(home) == 1
    for job in [job for job in site.sent if job.engine is other]:
        site.end(job)
    site.ask_many(4, "A")
    site.read(1, 3, engine=1, plugin=True, kv_usage=0.2)
    assert not other.queue.has_free_slot

    assert site.ask("A", prompt=5000).engine is other
