"""The server's options and limits."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from treadle.config import EngineArgs
from treadle.errors import ConfigError
from treadle.server.lora.modules import MAX_ADAPTERS, LoraModule
from treadle.text.answers.dialects import check_parser_names

MAX_BODY_BYTES = 16 << 20
# Of a conversation's body, whose images do not count against the limit above. It is twice what Anthropic takes.
MAX_BODY_BYTES_WITH_IMAGES = 64 << 20
# Prompts times n (or beams), in one request.
MAX_SEQUENCES = 4096
# Texts or documents in one request. OpenAI takes 2,048 texts, and Cohere this many documents.
MAX_POOLING_INPUTS = 10_000
MAX_TOKENIZE_CHARACTERS = 2 << 20
# Some templates take time in the square of this.
MAX_MESSAGES = 4096


@dataclass(frozen=True)
class ServerSettings:
    """The flags of `treadle serve` that are not the engine's."""

    # Any of them is accepted, and the first is reported.
    model_names: list[str]
    api_key: str | None = field(default=None, repr=False)
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None
    ignore_unsupported_tools: bool = False
    allowed_origins: list[str] = field(default_factory=list)
    # Prompts that are running or waiting.
    max_pending_requests: int = 1024
    shutdown_timeout: float = 20.0
    keep_alive_seconds: float = 5.0
    strict_requests: bool = False
    allow_any_model_name: bool = False
    cap_max_tokens: bool = False
    response_store_bytes: int = 256 << 20
    connection_timeout: float = 60.0
    max_reply_bytes: int = 128 << 20
    # Twice the strings of a `logit_bias` for every token of the largest vocabularies.
    max_body_values: int = 1 << 19
    lora_modules: list[LoraModule] = field(default_factory=list)
    allow_runtime_lora_updating: bool = False
    # Of all the large conversations that are arriving, waiting or being answered.
    max_held_body_bytes: int = 512 << 20

    def __post_init__(self) -> None:
        if self.api_key == "":
            raise ConfigError("the API key is empty")
        check_parser_names(tool_call_parser=self.tool_call_parser)
        self._check_adapters()

    @property
    def has_adapters(self) -> bool:
        """Now, or perhaps later."""
        return bool(self.lora_modules) or self.allow_runtime_lora_updating

    def engine_args(self, args: EngineArgs) -> EngineArgs:
        """With what these settings imply."""
        return args.replace(enable_lora=True) if self.has_adapters else args

    def _check_adapters(self) -> None:
        if self.has_adapters and self.allow_any_model_name:
            raise ConfigError(
                "--allow-any-model-name cannot go with adapters, since a mistyped adapter would get the base's answer;"
                " give each name that clients use for the base with --served-model-name"
            )
        if len(self.lora_modules) > MAX_ADAPTERS:
            raise ConfigError(f"--lora-modules has {len(self.lora_modules)} adapters; the limit is {MAX_ADAPTERS}")
        counts = Counter([*set(self.model_names), *(each.name for each in self.lora_modules)])
        if taken := [name for name, count in counts.items() if count > 1]:
            raise ConfigError(f"in --lora-modules, {taken[0]!r} is also the name of the base or of another adapter")
