"""Reads how a model pools from the files that sentence-transformers saves beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.checkpoint.files import read_json
from treadle.ops import PoolingMode
from treadle.pooling_recipe import PoolingRecipe

_MODES_BY_OLD_KEY: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "first",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "last",
}


def read_recipe(folder: Path, hf_config: Mapping[str, Any]) -> PoolingRecipe | None:
    if not (folder / "modules.json").is_file():
        return None
    pooling = read_json(folder / "1_Pooling/config.json")
    return PoolingRecipe(
        task="embed",
        modes=tuple(mode for key, mode in _MODES_BY_OLD_KEY.items() if pooling.get(key)),
        activation="normalise" if "Normalize" in (folder / "modules.json").read_text() else "none",
        max_length=read_json(folder / "sentence_bert_config.json").get("max_seq_length"),
    )
