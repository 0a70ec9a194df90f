"""Makes the catalog of a server with one model, which is loaded at the start and stays."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager

from treadle.api.async_llm import AsyncLLM
from treadle.api.llm_engine import LLMEngine
from treadle.checkpoint import repository_of
from treadle.checkpoint.hub.offline import staying_offline
from treadle.config import EngineArgs
from treadle.errors import EngineStateError, TreadleError
from treadle.server.catalog.catalog import NO_DOWNLOADS, Catalog
from treadle.server.service import Service
from treadle.server.settings import ServerSettings

logger = logging.getLogger("treadle")


@contextmanager
def open_sole_model(args: EngineArgs, settings: ServerSettings) -> Iterator[Catalog]:
    llm = AsyncLLM(args)
    catalog = Catalog.of(Service(llm, settings))
    with closing(catalog):
        try:
            _fetch_vision_encoder(llm.llm_engine)
        except TreadleError as error:
            logger.warning("%s will take only text: %s", args.model, error)
            catalog.models[0].takes_images = False
        with staying_offline(NO_DOWNLOADS):
            yield catalog
    if llm.errored:
        raise EngineStateError("the engine failed, so the server has stopped")


def _fetch_vision_encoder(engine: LLMEngine) -> None:
    """An engine would fetch it at the first image, and a client's request must not cause a download."""
    repository = repository_of(engine.args)
    may_have_one = repository.is_gguf or engine.load_request.hf_config.get("vision_config")
    if may_have_one and engine.front_end.generates and not repository.is_local:
        from treadle.executor.vision_download import download_vision

        download_vision(engine.args)
