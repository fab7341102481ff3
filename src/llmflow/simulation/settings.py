"""What a simulated engine is started with. Comments name the vLLM flag that a setting stands for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineSettings:
    model: str = "simulated"  # --served-model-name
    api_key: str | None = None  # --api-key
    slots: int = 16  # --max-num-seqs
    policy: Literal["priority", "fcfs"] = "priority"  # --scheduling-policy
    plugin: bool = False  # --scheduler-cls llmflow_vllm.Scheduler
    max_model_len: int = 8192  # --max-model-len
    block_size: int = 16  # --block-size
    kv_blocks: int = 65_536  # --num-gpu-blocks-override, less the one block that vLLM keeps for itself
    step_tokens: int = 8192  # --max-num-batched-tokens

    step_seconds: float = 0.025
    token_seconds: float = 0.0  # added to a step for each token that it computes
    answer_tokens: int = 48  # where an answer ends by itself
    embedding_size: int = 384

    def __post_init__(self) -> None:
        # vLLM refuses to start on these too. The engine relies on them to always make progress.
        if not 1 <= self.slots <= self.step_tokens:
            raise ValueError(
                f"slots must be between 1 and step_tokens ({self.step_tokens}), not {self.slots}"
            )
        if self.max_model_len > self.kv_tokens:
            raise ValueError(
                f"max_model_len ({self.max_model_len}) does not fit in the KV cache ({self.kv_tokens} tokens)"
            )

    @property
    def plugin_active(self) -> bool:
        return self.plugin and self.policy == "priority"

    @property
    def kv_tokens(self) -> int:
        return self.kv_blocks * self.block_size
