"""How much an engine holds at once, resolved once from the settings and the target."""

from dataclasses import dataclass

from .config import EngineConfig
from .models.spec import TargetSpec


@dataclass(frozen=True)
class Capacity:
    sequences: int  # that run at once, in the slots from 0 up
    step_tokens: int  # of prompts, in one step
    longest: int  # the context that is wanted; unless the user asked for it, memory may allow less
    caches_prefixes: bool
    snapshots: int  # the recurrent states that the prefix cache keeps on the device

    @property
    def null_slot(self) -> int:
        """It pads batches, and since it has no tokens left, it never commits anything."""
        return self.sequences

    @property
    def snapshot_slots(self) -> range:
        return range(self.null_slot + 1, self.null_slot + 1 + self.snapshots)


def resolve_capacity(config: EngineConfig, target: TargetSpec) -> Capacity:
    return Capacity(
        config.max_num_seqs,
        config.max_num_batched_tokens,
        config.max_model_len or target.max_positions,
        config.enable_prefix_caching,
        config.prefix_snapshots if config.enable_prefix_caching and target.stack.delta else 0,
    )
