"""vLLM's real scheduler with the plug-in, and no model. Runs in vLLM's environment."""

import copy
import functools
import itertools
from collections import deque

import torch
from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.support.real_vllm import CHAT_WEIGHTS

BLOCK = 32


@functools.cache
def _config():
    init_none_hash(sha256)
    return EngineArgs(
        model=CHAT_WEIGHTS,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=2048,
        block_size=BLOCK,
        scheduling_policy="priority",
        scheduler_cls="llmflow_vllm.Scheduler",
    ).create_engine_config()


class Rig:
    """Steps as vLLM's engine does: when asynchronous, a step is scheduled before the last one's output is in.

    Each token generated is its own position, so one that is lost or repeated shows.
    """

    def __init__(self, asynchronous, slots=4, blocks=1000, tokens=8192, lora=None, **scheduling):
        config = copy.deepcopy(_config())
        config.cache_config.num_gpu_blocks = blocks + 1  # vLLM keeps one
        config.lora_config = lora
        scheduling |= {"async_scheduling": asynchronous, "max_num_seqs": slots}
        scheduling |= {"max_num_batched_tokens": tokens, "max_num_scheduled_tokens": tokens}
        for name, value in scheduling.items():
            setattr(config.scheduler_config, name, value)
        layer = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(blocks + 1, [], [KVCacheGroupSpec(["layer"], layer)]),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
            log_stats=True,
        )
        self.requests = []
        self._depth = int(asynchronous)
        self._in_flight = deque()
        self._unique = itertools.count(10_000)

    @property
    def preemptions(self):
        return [request.num_preemptions for request in self.requests]

    def add(self, priority, prompt=8, output=500, prefix=0, sampling=None, **fields):
        """The first `prefix` tokens of every prompt are the same."""
        request = Request(
            request_id=str(len(self.requests)),
            prompt_token_ids=[7] * prefix + list(itertools.islice(self._unique, prompt - prefix)),
            sampling_params=SamplingParams(max_tokens=output, ignore_eos=True, **sampling or {}),
            pooling_params=None,
            arrival_time=len(self.requests),
            priority=priority,
            block_hasher=get_request_block_hasher(BLOCK, sha256),
            **fields,
        )
        self.requests.append(request)
        self.scheduler.add_request(request)
        return request

    def step(self, count=1):
        for _ in range(count):
            scheduled = self.scheduler.schedule()
            names = list(scheduled.num_scheduled_tokens)
            requests = [self.scheduler.requests[name] for name in names]
            output = ModelRunnerOutput(
                req_ids=names,
                req_id_to_index={name: index for index, name in enumerate(names)},
                sampled_token_ids=[[] if r.is_prefill_chunk else [r.num_computed_tokens] for r in requests],
            )
            self._in_flight.append((scheduled, output))
            if len(self._in_flight) > self._depth:
                self.scheduler.update_from_output(*self._in_flight.popleft())

    def runs(self, *requests):
        return all(request in self.scheduler.running for request in requests)

    def finish(self):
        """Step to the end, and check that every answer is whole."""
        for _ in range(20_000):
            if not self.scheduler.has_unfinished_requests():
                break
            self.step()
        for request in self.requests:
            start = request.num_prompt_tokens
            assert list(request.output_token_ids) == list(range(start, start + request.max_tokens))
        assert self.scheduler.kv_cache_manager.usage == 0
