"""Says whether a model takes images, without asking the Hub or loading its encoder."""

from treadle.checkpoint import Checkpoint
from treadle.checkpoint.hub import Repository
from treadle.config import EngineArgs
from treadle.errors import CheckpointError
from treadle.executor.loader import LoadRequest


def takes_images(args: EngineArgs, request: LoadRequest) -> bool:
    """It goes by the configuration and the names of files, so an encoder that is damaged shows only with an image."""
    checkpoint, hf_config = request.checkpoint, request.hf_config
    if args.max_images == 0 or checkpoint is None:
        return False
    if not isinstance(checkpoint, Repository):
        return bool(args.mmproj) or _has_mmproj(checkpoint, request)
    if not hf_config.get("vision_config"):
        return False
    from treadle.images.families import VISION_FAMILIES

    has_settings = not checkpoint.is_local or checkpoint.image_settings() is not None
    return has_settings and hf_config.get("model_type") in VISION_FAMILIES


def _has_mmproj(model: Checkpoint, request: LoadRequest) -> bool:
    from treadle.checkpoint.gguf.mmproj import find_mmproj
    from treadle.checkpoint.gguf.mmproj.projectors import PROJECTORS
    from treadle.checkpoint.gguf.model import GgufModel

    assert isinstance(model, GgufModel)
    if not model.repository.is_local:
        could_see = any(model.architecture in projector.architectures for projector in PROJECTORS.values())
        return could_see and model.repository.lists_mmproj(model.path)
    try:
        return not isinstance(find_mmproj(model, request.hf_config), str)
    except CheckpointError:
        return False
