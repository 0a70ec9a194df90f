"""The threads on which requests are rendered and tokenised."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.types import Scope

from treadle.server.large_bodies import let_next_in

Result = TypeVar("Result")

_NUM_IMAGE_THREADS = 16


class Preparer:
    """A request with images may wait long for a fetch, or for the encoder to load. So those have their own threads."""

    def __init__(self) -> None:
        self._image_threads = ThreadPoolExecutor(_NUM_IMAGE_THREADS, "treadle-image-request")

    async def run(self, prepare: Callable[[], Result], has_images: bool, scope: Scope) -> Result:
        if has_images:
            let_next_in(scope)
            return await asyncio.wrap_future(self._image_threads.submit(prepare))
        # This pool has many more threads than asyncio's, so a few slow grammars do not hold up other requests.
        prepared = await run_in_threadpool(prepare)
        let_next_in(scope)
        return prepared
