"""Chooses the format of each matrix, from how it is stored and what the user asked for."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import cast

from treadle.backends.cpu.weights import packed_bytes
from treadle.config import WeightFormat
from treadle.executor.memory import format_size
from treadle.values import KEPT_AS
from treadle.weights import DENSE_FORMATS, FOUR_BIT_FORMATS, Formats, MatrixFormat, Weight

logger = logging.getLogger("treadle")


def choose_formats(
    weights: list[Weight], stored_types: Mapping[str, str], asked: WeightFormat | None, is_native: bool
) -> Formats:
    """`stored_types` is by tensor name. Quantising twice loses more, so it is done only to save room."""
    types = set(stored_types.values())
    dense = Counter(KEPT_AS[each] for each in stored_types.values() if KEPT_AS.get(each) in DENSE_FORMATS)
    if asked in DENSE_FORMATS or not is_native:
        return Formats(asked or ("f32" if types == {"F32"} else "f16" if types == {"F16"} else "bf16"))
    stored: dict[str, MatrixFormat] = {}
    for weight in weights:
        for source in weight.sources:
            kept = KEPT_AS.get(stored_types.get(source.name, ""), "q8")
            shrinks = kept in DENSE_FORMATS or (
                asked == "q4" and weight.role == "layer" and kept not in FOUR_BIT_FORMATS
            )
            if source.name in stored_types and not (asked and shrinks):
                stored[source.name] = kept
    return Formats(asked or cast(WeightFormat, dense.most_common(1)[0][0] if dense else "q8"), stored)


def least_types(weights: list[Weight], has_mxfp4_experts: bool) -> dict[str, str]:
    """The smallest types that safetensors files could have these matrices in."""
    return {
        source.name: "MXFP4" if weight.num_experts and has_mxfp4_experts else "BF16"
        for weight in weights
        for source in weight.sources
    }


def report_conversions(weights: list[Weight], stored_types: Mapping[str, str], formats: Formats) -> None:
    """Types that the kernels cannot read take more room than their file, which should not come as a surprise."""
    if unread := {name: each for name, each in stored_types.items() if each not in KEPT_AS}:
        converted = [weight for weight in weights if any(source.name in unread for source in weight.sources)]
        logger.warning(
            "%d tensors of the type %s are converted to %s, so the weights take %s",
            len(unread),
            ", ".join(sorted(set(unread.values()))),
            name_formats(converted, formats) or formats.default,
            format_size(packed_bytes(weights, formats)),
        )


def name_formats(weights: list[Weight], formats: Formats) -> str:
    """Those that hold the layers, the commonest first."""
    sizes: Counter[str] = Counter()
    for weight in weights:
        if weight.inputs and weight.role == "layer":
            for source in weight.sources:
                sizes[formats.of(weight, source)] += weight.num_values // len(weight.sources)
    return "+".join(name for name, _ in sizes.most_common())
