"""Safetensors checkpoints that are published quantised. Each method has a file, and all give a `QuantisedMatrix`."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.checkpoint.quantised.awq import Awq
from treadle.checkpoint.quantised.compressed_tensors import CompressedTensors
from treadle.checkpoint.quantised.fp8 import Fp8
from treadle.checkpoint.quantised.gptq import Gptq
from treadle.checkpoint.quantised.method import Method
from treadle.checkpoint.quantised.settings import Settings, declared_settings

# By `quant_method`. MXFP4 needs no method, since the names of its tensors say all.
_METHODS: dict[str, Callable[[Settings], Method]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
}


def is_mxfp4(hf_config: Mapping[str, Any]) -> bool:
    settings = declared_settings(hf_config)
    return settings is not None and settings.method == "mxfp4"


def read_method(hf_config: Mapping[str, Any]) -> Method | None:
    """None if the checkpoint needs none. What cannot be read is refused here, before any weights are fetched."""
    settings = declared_settings(hf_config)
    if settings is None or settings.method == "mxfp4":
        return None
    if settings.method not in _METHODS:
        raise settings.refusal("quant_method", settings.method, [*_METHODS, "mxfp4"])
    return _METHODS[settings.method](settings)
