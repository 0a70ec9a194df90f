"""Fetches all the files that an engine would need, and says what it would take. Nothing is loaded."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.api.loading import draft_args_for
from treadle.checkpoint import open_checkpoint, repository_of
from treadle.checkpoint.versions import FileVersion
from treadle.config import EngineArgs
from treadle.errors import CheckpointError, TreadleError
from treadle.executor.capabilities import capabilities_of
from treadle.executor.infer_engine import request_for
from treadle.executor.survey import Survey, survey
from treadle.frontend.adapters import find_adapter_files
from treadle.lora.request import LoRARequest
from treadle.text.loading import load_tokenizer
from treadle.text.tokenizer import Tokenizer

logger = logging.getLogger("treadle")

# The tokenizer, with the tables that detokenising and grammars make of it, and the engine's other Python objects.
_BYTES_PER_TOKEN = 1 << 10
_ENGINE_BYTES = 16 << 20
# An adapter is kept as it was read, and again as it is packed: perhaps in wider floats, and with zeros between the
# projections that share a matrix.
_ADAPTER_BYTES_PER_STORED_BYTE = 5


@dataclass(frozen=True)
class EngineSurvey:
    model: Survey
    # A draft model has its cache cut to the target's, so it is counted with one for the same number of tokens.
    draft_model: Survey | None
    # Of the vision encoder with its largest tile and its cache. It is 0 for a model that takes only text.
    vision_bytes: int
    # Of as many adapters as stay in memory at once.
    adapter_bytes: int
    # What the engine takes beside those.
    other_bytes: int
    has_chat_template: bool
    # The files of all the weights but the adapters'.
    paths: list[Path]

    @property
    def bytes_without_cache(self) -> int:
        draft_bytes = self.draft_model.bytes_without_cache if self.draft_model else 0
        return self.model.bytes_without_cache + draft_bytes + self.vision_bytes + self.adapter_bytes + self.other_bytes

    def require_files(self) -> None:
        """A load would fetch them again."""
        if not all(path.exists() for path in self.paths):
            raise CheckpointError("its files have been deleted since the server started")


def survey_engine(args: EngineArgs, adapters: Sequence[LoRARequest] = (), ram_bytes: int | None = None) -> EngineSurvey:
    """A model that cannot fit in `ram_bytes` is refused before its download."""
    request = request_for(open_checkpoint(repository_of(args)), args)
    tokenizer = load_tokenizer(args)
    stored_sizes = [sum(path.stat().st_size for path in find_adapter_files(each, args)) for each in adapters]
    adapter_bytes = memory_of_adapters(args, stored_sizes)
    model = survey(request, ram_bytes)
    generates = not model.plan.whole.model.pooler
    speculation = args.speculation() if generates else None
    draft_model = None
    if speculation and speculation.model and not speculation.uses_predictor:
        draft_args = draft_args_for(args, speculation, capabilities_of(request.options.dist))
        load_tokenizer(draft_args)
        draft_model = survey(request_for(open_checkpoint(repository_of(draft_args)), draft_args), ram_bytes)
    vision_bytes, vision_files = _vision(args, model, tokenizer) if generates and args.max_images else (0, [])
    paths = [file.path for file in (*model.files, *(draft_model.files if draft_model else ()), *vision_files)]
    other_bytes = _ENGINE_BYTES + len(tokenizer) * _BYTES_PER_TOKEN
    return EngineSurvey(
        model, draft_model, vision_bytes, adapter_bytes, other_bytes, bool(tokenizer.chat_template), paths
    )


def memory_of_adapters(args: EngineArgs, stored_sizes: Iterable[int]) -> int:
    """The most that an engine takes for adapters whose files have these sizes. It keeps only so many at once."""
    config = args.lora_config()
    kept_sizes = sorted(stored_sizes, reverse=True)[: config.num_kept if config else 0]
    return _ADAPTER_BYTES_PER_STORED_BYTE * sum(kept_sizes)


def _vision(args: EngineArgs, model: Survey, tokenizer: Tokenizer) -> tuple[int, list[FileVersion]]:
    """As in an engine, an encoder that cannot be used does not stop text, unless the user has named it."""
    from treadle.executor.vision_survey import survey_vision

    try:
        return survey_vision(args, model, tokenizer)
    except TreadleError as error:
        if args.mmproj:
            raise
        logger.warning("%s will take only text: %s", args.model, error)
        return 0, []
