"""What the engine reports as it works."""

from dataclasses import dataclass
from typing import Protocol

from treadle.tasks.task import Task


@dataclass(slots=True)
class EngineStats:
    """Totals since the engine was made."""

    num_steps: int = 0
    num_computed_tokens: int = 0
    num_generated_tokens: int = 0
    num_preemptions: int = 0
    num_block_copies: int = 0
    # Of speculation: how often a sequence had drafts, how many tokens they were, and how many of those were right.
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    # Those that were not computed because the prefix cache on disk had them.
    num_restored_tokens: int = 0
    # The tiles of images that the vision encoder has computed.
    num_encoded_tiles: int = 0
    # How often a LoRA adapter was put into a slot of the back end.
    num_adapter_loads: int = 0


class Observer(Protocol):
    """Is told of tokens and of requests that end, as the server's metrics are.

    It is called with the engine's lock held, so it must be quick. It only reads the task.
    """

    def tokens_generated(self, task: Task, count: int, now: float) -> None:
        """The task's metrics still hold the time of its previous token."""

    def request_ended(self, task: Task) -> None: ...
