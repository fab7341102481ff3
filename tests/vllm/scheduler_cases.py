"""The plug-in in vLLM's own scheduler, step by step. vLLM's environment has no pytest, hence unittest."""

import random
import unittest
from concurrent.futures import Future
from unittest import mock

from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from llmflow_vllm import internals
from tests.vllm.scheduler_rig import BLOCK, Rig


class Synchronous(unittest.TestCase):
    asynchronous = False

    def rig(self, borrowers=0, prompt=8, prefix=0, **settings):
        rig = Rig(self.asynchronous, **settings)
        self.enterContext(self.assertNoLogs("vllm.llmflow", "WARNING"))  # standing aside would pass some
        for _ in range(borrowers):
            rig.add(10, prompt, prefix=prefix)
        rig.step(3)
        return rig

    def test_one_name_gives_the_scheduler_that_vllm_would_choose(self):
        assert isinstance(self.rig().scheduler, AsyncScheduler) == self.asynchronous

    def test_48_owners_start_in_one_step(self):
        rig = self.rig(borrowers=64, slots=64, blocks=2000)
        owners = [rig.add(0, prompt=100, output=20) for _ in range(48)]
        rig.step()
        assert rig.runs(*owners)
        rig.finish()
        assert rig.preemptions == [0] * 16 + [1] * 48 + [0] * 48

    def test_a_burst_displaces_no_faster_than_its_prompts_are_computed(self):
        rig = self.rig(borrowers=64, slots=64, blocks=2000)
        owners = [rig.add(0, prompt=500) for _ in range(48)]
        for started in (17, 33, 48):
            rig.step()
            assert sum(map(rig.runs, owners)) == sum(rig.preemptions) == started

    def test_an_owner_takes_only_the_blocks_that_it_lacks(self):
        rig = self.rig(borrowers=3, prompt=3 * BLOCK + 1, blocks=14)
        owner = rig.add(0, prompt=6 * BLOCK)
        rig.step()
        assert rig.runs(owner)
        assert rig.preemptions == [0, 0, 1, 0]

    def test_blocks_that_an_owner_also_holds_are_not_worth_a_preemption(self):
        rig = self.rig(blocks=14)
        for priority in (0, 10, 10):
            rig.add(priority, prompt=8 * BLOCK + 1, prefix=8 * BLOCK)
        rig.step(2)
        rig.add(0, prompt=6 * BLOCK)
        rig.step(10)
        assert rig.preemptions == [0] * 4

    def test_a_prefix_in_the_cache_is_not_room_to_find(self):
        rig = self.rig(borrowers=3, prompt=8 * BLOCK + 1, prefix=8 * BLOCK, blocks=12)
        owner = rig.add(0, prompt=10 * BLOCK, prefix=8 * BLOCK)
        rig.step()
        assert rig.runs(owner)
        assert rig.preemptions == [0, 0, 1, 0]

    def test_owners_with_one_new_prefix_need_its_blocks_once(self):
        rig = self.rig(borrowers=4, prompt=7 * BLOCK + 1, slots=8, blocks=32)
        owners = [rig.add(0, prompt=4 * BLOCK + 1, prefix=4 * BLOCK) for _ in range(4)]
        rig.step()
        assert rig.runs(*owners)
        assert sum(rig.preemptions) == 1

    def test_nobody_is_preempted_while_a_prompt_takes_the_steps_tokens(self):
        rig = self.rig(borrowers=1, slots=2, tokens=64)
        rig.add(2, prompt=640)
        rig.step()
        owner = rig.add(0)
        rig.step(9)
        assert rig.preemptions == [0, 0, 0]
        rig.step()
        assert rig.runs(owner)

    def test_nobody_is_preempted_until_the_owners_grammar_is_compiled(self):
        rig = self.rig(borrowers=4)
        owner = rig.add(0, sampling={"structured_outputs": StructuredOutputsParams(regex="a+")})
        owner.structured_output_request.grammar = compiled = Future()
        rig.step(5)
        assert not any(rig.preemptions)
        compiled.set_result(mock.Mock())
        rig.scheduler.schedule()
        assert rig.runs(owner)

    def test_nobody_is_preempted_for_an_adapter_that_has_no_place(self):
        rig = self.rig(slots=2, lora=LoRAConfig(max_loras=1))
        first, second = (LoRARequest(str(number), number, "/adapter") for number in (1, 2))
        for _ in range(2):
            rig.add(10, lora_request=first)
        rig.step()
        rig.add(0, lora_request=second)
        rig.step(5)
        assert not any(rig.preemptions)
        same_adapter = rig.add(0, lora_request=first)
        rig.step()
        assert rig.runs(same_adapter)

    def test_a_request_about_to_end_is_waited_for(self):
        rig = self.rig(borrowers=1, slots=2)
        rig.add(20, output=2)
        rig.step(2)
        owner = rig.add(0)
        rig.step(2)
        assert rig.runs(owner)
        assert not any(rig.preemptions)

    def test_an_owner_that_vllm_passes_over_displaces_ever_more_rarely(self):
        rig = self.rig(borrowers=4)
        owner = rig.add(0)
        rig.scheduler._ec_transfer_pending = lambda request, *_: request is owner
        rig.step(100)
        assert 1 <= sum(rig.preemptions) <= 5

    def test_on_fcfs_nobody_is_preempted(self):
        rig = self.rig(borrowers=4, policy="fcfs")
        rig.add(0)
        rig.finish()
        assert not any(rig.preemptions)

    def test_in_random_traffic_every_preemption_lets_an_owner_in_and_every_answer_is_whole(self):
        served = 0
        for seed in range(12):
            chance = random.Random(seed)
            rig = self.rig(slots=6, blocks=chance.choice([24, 200]), tokens=chance.choice([128, 2048]))
            for _ in range(300):
                while chance.random() < 0.2:
                    prefix = chance.choice([0, 3 * BLOCK])
                    prompt, output = prefix + chance.randint(1, 200), chance.randint(1, 40)
                    rig.add(chance.choice([0, 2, 10, 11, 12]), prompt, output, prefix)
                waiting = [request for request in rig.scheduler.waiting if request.priority == 0]
                with mock.patch.object(internals, "preempt", wraps=internals.preempt) as preempt:
                    rig.step()
                if preempt.called:
                    served += 1
                    if self.asynchronous:  # it may also be counting on a request that is about to end
                        rig.step()
                    assert any(request.num_computed_tokens for request in waiting), seed
            rig.finish()
        assert served > 50


class Asynchronous(Synchronous):
    asynchronous = True
