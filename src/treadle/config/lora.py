"""The limits on LoRA adapters."""

from dataclasses import dataclass

from treadle.config.checks import require_positive
from treadle.errors import ConfigError

# The kernels take four times this, for a matrix that holds four projections.
_GREATEST_RANK = 1024


@dataclass(frozen=True)
class LoraConfig:
    """An adapter takes only the memory that its own ranks need, so high limits cost nothing."""

    max_loras: int = 16
    max_lora_rank: int = 512
    max_cpu_loras: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "max_loras", "max_lora_rank", "max_cpu_loras")
        if self.max_lora_rank > _GREATEST_RANK:
            raise ConfigError(f"max_lora_rank may be at most {_GREATEST_RANK}, not {self.max_lora_rank}")

    @property
    def num_kept(self) -> int:
        """How many adapters are kept as they were read, beside those that requests hold."""
        return max(self.max_loras, self.max_cpu_loras or 0)
