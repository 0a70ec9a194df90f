"""Works out what a model's vision encoder would take. It fetches the encoder's files, but reads no weight."""

from treadle.checkpoint.versions import FileVersion
from treadle.checkpoint.vision import open_named_mmproj, open_vision
from treadle.config import EngineArgs
from treadle.errors import CheckpointError
from treadle.executor.capabilities import capabilities_of
from treadle.executor.image_encoder import encoder_formats, tile_bytes
from treadle.executor.parameters import match_tensors, named_parameters
from treadle.executor.survey import Survey
from treadle.images.families import VISION_FAMILIES
from treadle.images.picture import Size
from treadle.text.tokenizer import Tokenizer

# Every family shrinks an image of this size, so it gets the largest tiles.
_LARGE_IMAGE = Size(8192, 8192)


def survey_vision(args: EngineArgs, model: Survey, tokenizer: Tokenizer) -> tuple[int, list[FileVersion]]:
    """The bytes of its weights and of its largest tile's activations, and its files. 0 for a model that cannot see."""
    request, plan = model.request, model.plan
    assert request.checkpoint
    if args.mmproj:
        files = open_named_mmproj(request.checkpoint, request.hf_config, args.mmproj)
    elif isinstance(found := open_vision(request.checkpoint, request.hf_config), str):
        return 0, []
    else:
        files = found
    model_type = str(files.config.get("model_type"))
    if model_type not in VISION_FAMILIES:
        raise CheckpointError(f"the vision encoder of {model_type!r} is not supported")
    build_tower, processor_type = VISION_FAMILIES[model_type]
    tower = build_tower(files.config, plan.whole.model.width)

    parameters = named_parameters(tower.weights, tower.other_prefixes)
    find, versions = files.tensors.open_tensors(parameters)
    formats = encoder_formats(tower, match_tensors(parameters, find), request, plan)
    weight_bytes = capabilities_of(plan.dist_config).weight_bytes(tower.weights, formats)
    overrides = args.mm_processor_kwargs or {}
    processor = processor_type(tokenizer, files.config, tower.patching, files.image_settings, overrides)
    tile_sizes = processor.lay_out(_LARGE_IMAGE, False).tile_sizes
    return weight_bytes + max(tile_bytes(tower, size) for size in tile_sizes), versions
