"""All that the plug-in reads or changes in vLLM's scheduler. Written against vLLM 0.32 and 0.33."""

import inspect
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Any

from llmflow_vllm.decision import FIRST_BORROWER, LAST_OWNER, Block, Owner, Room, Running

_ATTRIBUTES = (
    "_pause_state.name",
    "block_size",
    "connector",
    "ec_connector",
    "hash_block_size",
    "kv_cache_manager.block_pool.get_num_free_blocks",
    "kv_cache_manager.watermark_blocks",
    "kv_holding_waiting",
    "lora_config",
    "max_num_active_reqs",
    "max_num_scheduled_tokens",
    "prev_step_scheduled_req_ids",
    "requests",
    "running",
    "scheduler_config.enable_chunked_prefill",
    "scheduler_config.long_prefill_token_threshold",
    "scheduler_config.policy",
    "scheduler_reserve_full_isl",
    "waiting.peek_request",
)
# Each method, with the arguments that we give it.
_METHODS = {
    "_handle_blocked_waiting_request": "request",
    "_preempt_request": "request timestamp",
    "kv_cache_manager.get_blocks": "request_id",
    "kv_cache_manager.get_computed_blocks": "request",
    "kv_cache_manager.prefix_cache_lookup_enabled": "request",
    "kv_cache_manager.coordinator.get_num_blocks_to_allocate": (
        "request_id num_tokens new_computed_blocks num_encoder_tokens total_computed_tokens"
        " num_local_computed_tokens num_tokens_main_model apply_admission_cap prefill_end"
    ),
}


def obstacle(scheduler: Any) -> str | None:
    """Why the plug-in cannot preempt in this scheduler, if there is a reason."""
    for name in (*_ATTRIBUTES, *_METHODS):
        try:
            found = attrgetter(name)(scheduler)
            if name in _METHODS:
                inspect.signature(found).bind(**dict.fromkeys(_METHODS[name].split()))
        except (AttributeError, TypeError):
            return f"it does not recognise this vLLM, whose scheduler lacks or has changed {name}"
    if scheduler.scheduler_config.policy != "priority":
        return "it needs --scheduling-policy priority"
    if scheduler.connector is not None or scheduler.ec_connector is not None:
        # A connector frees blocks late and admits in two stages, so a preemption may let nobody in.
        return "it does not work with a KV or encoder-cache connector"
    return None


def contested(scheduler: Any) -> bool:
    """Whether an owner waits while a borrower runs. Most steps cost no more than this."""
    return (
        bool(scheduler.waiting)
        and scheduler.waiting.peek_request().priority <= LAST_OWNER
        and scheduler._pause_state.name == "UNPAUSED"
        and any(request.priority >= FIRST_BORROWER for request in scheduler.running)
    )


def room(scheduler: Any) -> Room:
    cache = scheduler.kv_cache_manager
    return Room(
        # A session that waits for more input keeps its slot.
        slots=scheduler.max_num_active_reqs - len(scheduler.running) - len(scheduler.kv_holding_waiting),
        blocks=cache.block_pool.get_num_free_blocks() - cache.watermark_blocks,
        tokens=scheduler.max_num_scheduled_tokens,
        block_size=scheduler.block_size,
        chunked=scheduler.scheduler_config.enable_chunked_prefill,
    )


def running(scheduler: Any) -> list[Running]:
    return [_running(scheduler, request) for request in scheduler.running]


def ready_owners(scheduler: Any) -> Iterator[Any]:
    """The waiting owners that vLLM would not pass over if it had room, in its order."""
    adapters = {each.lora_request.lora_int_id for each in scheduler.running if each.lora_request}
    for request in takewhile(lambda each: each.priority <= LAST_OWNER, scheduler.waiting):
        # While its slots are full, vLLM itself never looks whether a grammar has been compiled.
        if not scheduler._handle_blocked_waiting_request(request=request) or request.num_stale_output_tokens:
            continue
        if scheduler.lora_config and request.lora_request:
            if len(adapters | {request.lora_request.lora_int_id}) > scheduler.lora_config.max_loras:
                continue
            adapters.add(request.lora_request.lora_int_id)
        yield request


def owner(scheduler: Any, request: Any) -> Owner:
    cache, size = scheduler.kv_cache_manager, scheduler.block_size
    hits, cached_tokens, _ = cache.get_computed_blocks(request=request)
    tokens = _chunk(scheduler, request.num_tokens - cached_tokens)
    must_fit = request.num_tokens if scheduler.scheduler_reserve_full_isl else cached_tokens + tokens
    needed = cache.coordinator.get_num_blocks_to_allocate(
        request_id=request.request_id,
        num_tokens=must_fit,
        new_computed_blocks=hits.blocks,
        num_encoder_tokens=0,
        total_computed_tokens=cached_tokens,
        num_local_computed_tokens=cached_tokens,
        num_tokens_main_model=must_fit,
        apply_admission_cap=True,
        prefill_end=max(request.num_prompt_tokens, request.num_tokens - 1),
    )
    cached = list(_blocks(hits))
    stride = size // scheduler.hash_block_size
    names = request.block_hashes[stride - 1 :: stride] if cache.prefix_cache_lookup_enabled(request) else []
    return Owner(
        name=request.request_id,
        tokens=tokens,
        new_blocks=needed - sum(not block.users for block in cached),  # vLLM's count includes the idle hits
        cached=cached,
        shareable=names[cached_tokens // size : (cached_tokens + tokens - 1) // size],
    )


def preempt(scheduler: Any, name: str) -> None:
    request = scheduler.requests[name]
    # Output that is in flight is still delivered, as when vLLM preempts for blocks.
    scheduler._preempt_request(request=request, timestamp=time.monotonic())
    scheduler.running.remove(request)
    # Were it resumed in this very step, the model runner would need all its tokens again.
    scheduler.prev_step_scheduled_req_ids.discard(name)


def _running(scheduler: Any, request: Any) -> Running:
    computed, in_flight = request.num_computed_tokens, request.num_output_placeholders
    # vLLM's own test, under asynchronous scheduling, that a request needs no further step.
    ending = in_flight > 0 and computed + 2 - in_flight >= request.num_prompt_tokens + request.max_tokens
    tokens = _chunk(scheduler, request.num_tokens_with_spec + in_flight - computed)
    size = scheduler.block_size
    return Running(
        name=request.request_id,
        priority=request.priority,
        arrival=request.arrival_time,
        blocks=partial(_held_blocks, scheduler, request.request_id),
        step_tokens=tokens,
        step_blocks=(computed + tokens - 1) // size - (computed - 1) // size,
        ending=ending,
    )


def _chunk(scheduler: Any, tokens: int) -> int:
    """How many of a request's tokens one step may compute."""
    if not scheduler.scheduler_config.enable_chunked_prefill:
        return tokens
    limit: int = scheduler.scheduler_config.long_prefill_token_threshold or scheduler.max_num_scheduled_tokens
    return min(tokens, limit)


def _held_blocks(scheduler: Any, name: str) -> Iterable[Block]:
    return _blocks(scheduler.kv_cache_manager.get_blocks(request_id=name))


def _blocks(groups: Any) -> Iterable[Block]:
    return (
        Block(each.block_id, each.ref_cnt) for group in groups.blocks for each in group if not each.is_null
    )
