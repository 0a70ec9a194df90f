"""Notices the tensors of a GGUF file that belong to no part of its model.

`checkpoint/unread.py` looks only within the parts that are loaded. So with a damaged name or count of layers, a model
would run without its head, its rope's factors or its last layers.
"""

import logging
import re

import gguf

from treadle.checkpoint.gguf.header import quoted
from treadle.checkpoint.gguf.ollama import Contents
from treadle.errors import CheckpointError

logger = logging.getLogger(__name__)

_IN_A_LAYER = re.compile(r"blk\.(\d{1,9})\.")
# What the names of tensors begin with. Ollama's converter keeps the layer for multi-token prediction under "mtp".
_KNOWN_PARTS = {name.partition(".")[0] for name in gguf.TENSOR_NAMES.values()} | {"mtp"}


def check_tensor_names(contents: Contents) -> None:
    num_layers = contents.values.get("block_count")
    for name in contents.tensors:
        found = _IN_A_LAYER.match(name)
        if found and type(num_layers) is int and int(found[1]) >= num_layers:
            raise CheckpointError(f"the GGUF file has the tensor {quoted(name)}, but its block_count is {num_layers}")
    # A converter may have copied something harmless, so this is no reason to refuse the file.
    if unknown := [name for name in contents.tensors if name.partition(".")[0] not in _KNOWN_PARTS]:
        logger.warning(
            "the GGUF file has tensors with unknown names, such as %s, which are not used; if the answers are poor, the"
            " file may be damaged",
            quoted(unknown[0]),
        )
