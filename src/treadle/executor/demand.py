"""What a model is loaded for, as far as that decides how much memory it needs."""

from dataclasses import dataclass, field

from treadle.config import SchedulerConfig
from treadle.pooling_recipe import PoolingRecipe


@dataclass(frozen=True)
class Demand:
    """The work that a model has to serve, and the other model of its engine if it has one."""

    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    # The context that the user asked for. With None, the model's own is cut down to what the cache holds.
    max_model_len: int | None = None
    # For a target model: the memory to leave for its draft model, which is loaded next.
    draft_bytes: int = 0
    # For a draft model: the RAM that its target holds. On a GPU it is 0, since only free memory counts there.
    target_bytes: int = 0
    # For a draft model: the tokens in its target's cache. Its own cache never needs to hold more.
    target_cache_tokens: int | None = None
    # Whether the model's layer for multi-token prediction is loaded too.
    with_predictor: bool = False
    # For a model that embeds, classifies or scores.
    pooling: PoolingRecipe | None = None

    def tokens_per_step(self, context: int) -> int:
        """The most that one step computes. Without chunked prefill, a whole prompt may come on top of the budget."""
        if self.scheduler.enable_chunked_prefill:
            return self.scheduler.max_num_batched_tokens
        return self.scheduler.max_num_batched_tokens + context
