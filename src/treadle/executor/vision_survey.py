"""Works out what a model's vision encoder would take. It fetches the encoder's files, but reads no weight."""

from treadle.checkpoint.versions import FileVersion
from treadle.checkpoint.vision import open_vision
from treadle.config import EngineArgs
from treadle.errors import CheckpointError
from treadle.executor.capabilities import capabilities_of
from treadle.executor.image_encoder import encoder_formats, tile_bytes
from treadle.executor.parameters import match_tensors, tower_parameters
from treadle.executor.survey import Survey
from treadle.images.families import build_vision
from treadle.images.picture import Size
from treadle.text.tokenizer import Tokenizer

# Every family shrinks an image of this size, so it gets the largest tiles.
_LARGE_IMAGE = Size(8192, 8192)


def survey_vision(args: EngineArgs, model: Survey, tokenizer: Tokenizer) -> tuple[int, list[FileVersion]]:
    """Returns the memory that the vision encoder needs, and its files. A model that cannot see needs none.

    The memory is that of the weights, of the largest tile's activations, and of a full image cache.
    """
    request, plan = model.request, model.plan
    assert request.checkpoint
    files = open_vision(request.checkpoint, request.hf_config, args.mmproj)
    if isinstance(files, str):
        return 0, []
    vision = build_vision(files, plan.whole.model.width)
    if isinstance(vision, str):
        raise CheckpointError(vision)

    tower = vision.tower
    parameters = tower_parameters(tower)
    find, versions = files.tensors.open_tensors(parameters)
    formats = encoder_formats(tower, match_tensors(parameters, find), request, plan)
    weight_bytes = capabilities_of(plan.dist_config).weight_bytes(tower.weights, formats)
    processor = vision.processor(tokenizer, args.mm_processor_kwargs or {})
    tile_sizes = processor.lay_out(_LARGE_IMAGE, is_low_detail=False).tile_sizes
    return weight_bytes + max(tile_bytes(tower, size) for size in tile_sizes) + args.image_cache_limit, versions
