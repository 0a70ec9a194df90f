"""Runs any number of pooling requests on the caller's thread, while another thread tokenises the next ones."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

from treadle.engine.core import EngineCore
from treadle.engine.handle import GenerationHandle
from treadle.outputs import GenerationStatus, VectorOutput
from treadle.request import Request

# Requests are made in batches, which end at either of these. A step takes fewer tokens by default, so it never runs
# short. A server submits and collects a batch on its event loop, which must not be held up.
_BATCH_TOKENS = 2048
_BATCH_REQUESTS = 128


def run_in_order(core: EngineCore, requests: Iterator[Request]) -> Generator[VectorOutput]:
    """It holds a few batches, however many requests there are. Leaving it cancels those in the engine.

    If a request cannot be made, its error is raised, and the requests just before it give no output.
    """
    submitted: deque[GenerationHandle] = deque()
    num_tokens = 0
    batch: list[Request] = []
    batches = _read_ahead(requests)
    try:
        for batch in batches:
            for request in batch:
                submitted.append(core.submit(request))
                num_tokens += len(request.prompt_token_ids)
            while num_tokens > _BATCH_TOKENS:
                num_tokens -= len(submitted[0].request.prompt_token_ids)
                yield _first_output(core, submitted)
        while submitted:
            yield _first_output(core, submitted)
    finally:
        # Ctrl-C may have come before a request of the latest batch had its handle.
        for request in [*(handle.request for handle in submitted), *batch]:
            core.cancel(request)
        batches.close()


def _first_output(core: EngineCore, submitted: deque[GenerationHandle]) -> VectorOutput:
    while submitted[0].status is GenerationStatus.RUNNING:
        core.step_for(submitted[0])
    return submitted.popleft().pooled_output()


def _read_ahead(requests: Iterator[Request]) -> Generator[list[Request]]:
    """A short call is not worth a thread, so the first batch is made here."""
    batch, is_last = next_batch(requests)
    with ThreadPoolExecutor(1, "treadle-tokeniser") as tokeniser:
        while not is_last:
            upcoming = tokeniser.submit(next_batch, requests)
            yield batch
            batch, is_last = upcoming.result()
    yield batch


def next_batch(requests: Iterator[Request]) -> tuple[list[Request], bool]:
    """Also returns whether it has found the end of the requests."""
    batch = []
    num_tokens = 0
    for request in requests:
        batch.append(request)
        num_tokens += len(request.prompt_token_ids)
        if num_tokens >= _BATCH_TOKENS or len(batch) == _BATCH_REQUESTS:
            return batch, False
    return batch, True
