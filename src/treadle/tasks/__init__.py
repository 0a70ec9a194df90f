"""The kinds of request, one file each. `start_task` is the only place that tells them apart."""

from treadle.cache.manager import CacheManager
from treadle.request import Request
from treadle.tasks.beams import BeamSearchTask
from treadle.tasks.call_or_answer import CallOrAnswerTask
from treadle.tasks.pooling import AnswerScoringTask, PoolingTask
from treadle.tasks.sampling import SamplingTask
from treadle.tasks.scoring import ScoringTask
from treadle.tasks.task import Task
from treadle.text.detokenizer import Vocabulary


def start_task(request: Request, cache_manager: CacheManager, vocabulary: Vocabulary) -> Task:
    if request.pooling:
        kind = AnswerScoringTask if request.pooling.answer_ids else PoolingTask
        return kind(request, cache_manager, vocabulary)
    if request.params.max_tokens == 0:
        return ScoringTask(request, cache_manager, vocabulary)
    if request.params.num_beams > 1:
        return BeamSearchTask(request, cache_manager, vocabulary)
    if request.rules.calls:
        return CallOrAnswerTask(request, cache_manager, vocabulary)
    return SamplingTask(request, cache_manager, vocabulary)
