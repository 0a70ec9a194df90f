"""Fetches all the files that an engine would need, and says what it would take. Nothing is loaded."""

from dataclasses import dataclass
from pathlib import Path

from treadle.api.loading import draft_args_for
from treadle.checkpoint import open_checkpoint, repository_of
from treadle.config import EngineArgs
from treadle.errors import CheckpointError
from treadle.executor.capabilities import capabilities_of
from treadle.executor.infer_engine import request_for
from treadle.executor.survey import Survey, survey
from treadle.text.loading import load_tokenizer

# The tokenizer, with the tables that detokenising and grammars make of it, and the engine's other Python objects.
_BYTES_PER_TOKEN = 1 << 10
_ENGINE_BYTES = 16 << 20


@dataclass(frozen=True)
class EngineSurvey:
    model: Survey
    # A draft model has its cache cut to the target's, so it is counted with one for the same number of tokens.
    draft_model: Survey | None
    # What the engine takes beside those two.
    other_bytes: int
    has_chat_template: bool

    @property
    def paths(self) -> list[Path]:
        return [file.path for each in (self.model, self.draft_model) if each for file in each.files]

    @property
    def bytes_without_cache(self) -> int:
        draft_bytes = self.draft_model.bytes_without_cache if self.draft_model else 0
        return self.model.bytes_without_cache + draft_bytes + self.other_bytes

    def require_files(self) -> None:
        """A load would fetch them again."""
        if not all(path.exists() for path in self.paths):
            raise CheckpointError("its files have been deleted since the server started")


def survey_engine(args: EngineArgs) -> EngineSurvey:
    request = request_for(open_checkpoint(repository_of(args)), args)
    tokenizer = load_tokenizer(args)
    model = survey(request)
    speculation = None if model.plan.whole.model.pooler else args.speculation()
    draft_model = None
    if speculation and speculation.model and not speculation.uses_predictor:
        draft_args = draft_args_for(args, speculation, capabilities_of(request.options.dist))
        load_tokenizer(draft_args)
        draft_model = survey(request_for(open_checkpoint(repository_of(draft_args)), draft_args))
    other_bytes = _ENGINE_BYTES + len(tokenizer) * _BYTES_PER_TOKEN
    return EngineSurvey(model, draft_model, other_bytes, bool(tokenizer.chat_template))
