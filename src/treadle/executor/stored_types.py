"""What loading needs to know about a checkpoint's types: the least that they could be, and which get converted."""

import logging
from collections.abc import Mapping

from treadle.backends.cpu.weights import packed_bytes
from treadle.executor.memory import format_size
from treadle.quant.choice import Formats
from treadle.quant.formats import KEPT_AS
from treadle.weights import Weight

logger = logging.getLogger("treadle")


def least_types(weights: list[Weight], has_mxfp4_experts: bool) -> dict[str, str]:
    """The smallest types that safetensors files could have these matrices in."""
    return {
        source.name: "MXFP4" if weight.num_experts and has_mxfp4_experts else "BF16"
        for weight in weights
        for source in weight.sources
    }


def report_conversions(weights: list[Weight], stored_types: Mapping[str, str], formats: Formats) -> None:
    """Types that the kernels cannot read take more room than their file, which should not come as a surprise."""
    unreadable = {name: stored_type for name, stored_type in stored_types.items() if stored_type not in KEPT_AS}
    if not unreadable:
        return
    results = {
        formats.of(weight, source) for weight in weights for source in weight.sources if source.name in unreadable
    }
    logger.warning(
        "%d tensors of the type %s are converted to %s, so the weights take %s",
        len(unreadable),
        ", ".join(sorted(set(unreadable.values()))),
        " and ".join(sorted(results)) or formats.default,
        format_size(packed_bytes(weights, formats)),
    )
