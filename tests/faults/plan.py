"""What a seed decides: the store, the settings that matter, and the faults in their order."""

import random
from dataclasses import dataclass

OUTAGES = {
    "postgres": ("database_killed", "database_frozen", "database_restarted"),
    "sqlite": ("database_locked",),
}
ENGINE_FAULTS = ("engine_killed", "engine_frozen")
OTHERS = ("gateway_killed", "gateway_stopped", "disk_full", "clients_vanish", "client_stalls")
EPISODES = 3


@dataclass(frozen=True)
class Plan:
    seed: int
    store: str
    fail_closed: bool
    reclaim: str
    episodes: tuple[tuple[str, ...], ...]  # a fault, then those that come and go while it lasts

    @property
    def faults(self):
        return [fault for episode in self.episodes for fault in episode]

    def __str__(self):
        episodes = ", ".join(" + ".join(episode) for episode in self.episodes)
        return (
            f"seed {self.seed}, {self.store}, failing {'closed' if self.fail_closed else 'open'}: {episodes}"
        )


def plan_of(seed):
    chance = random.Random(seed)
    store = chance.choice(["postgres", "postgres", "sqlite"])
    fail_closed = chance.random() < 0.5
    cut = ("commit_cut",) if store == "postgres" else ()

    def episode(fault):
        meanwhile = [()]
        if fault in OUTAGES[store]:
            meanwhile += [("gateway_killed",)]
            if not fail_closed:  # or there would be no traffic for these to hit
                meanwhile += [("disk_full", "gateway_killed"), ("engine_killed",)]
        elif fault in ENGINE_FAULTS:
            meanwhile += [(), ("gateway_killed",), ("disk_full",), cut]
        return (fault, *chance.choice(meanwhile))

    faults = chance.sample([*OUTAGES[store], *ENGINE_FAULTS, *OTHERS, *cut], EPISODES)
    return Plan(seed, store, fail_closed, chance.choice(["unsent", "all"]), tuple(map(episode, faults)))
