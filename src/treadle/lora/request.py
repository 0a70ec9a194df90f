"""How a caller names an adapter."""

from dataclasses import dataclass, field
from os import PathLike, fspath

from treadle.errors import InvalidRequestError


@dataclass(unsafe_hash=True)
class LoRARequest:
    """An adapter in a folder as PEFT saves it, in a GGUF file, or on the Hub.

    Only what is at the path decides an answer. The name is for messages, and the id for `remove_lora` and `pin_lora`.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = field(default="", compare=False)
    base_model_name: str | None = field(default=None, compare=False)
    # Reads the files again even if they do not seem to have changed.
    load_inplace: bool = field(default=False, compare=False)
    # The files say this for themselves.
    is_3d_lora_weight: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.lora_path, str | PathLike) or not self.lora_path:
            raise InvalidRequestError("lora_path must name the adapter's folder, file or repository", "lora_request")
        if not hasattr(self.lora_int_id, "__index__") or self.lora_int_id < 1:
            raise InvalidRequestError(f"lora_int_id must be 1 or more, not {self.lora_int_id!r}", "lora_request")
        self.lora_path = fspath(self.lora_path)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path
