"""What all routes share: the engine, admission, and the checks of a request's size."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from treadle.api.async_llm import AsyncLLM
from treadle.errors import ContextOverflowError, InvalidRequestError
from treadle.request import Request
from treadle.sampling_params import RequestOutputKind, SamplingParams
from treadle.server.errors import ApiError
from treadle.server.fingerprint import ServerFingerprint
from treadle.server.lora.served import ServedAdapter, ServedAdapters
from treadle.server.protocol import GenerationRequest
from treadle.server.reply_size import ReplySize
from treadle.server.report import CLIENT_LEFT, Report
from treadle.server.settings import MAX_SEQUENCES, ServerSettings
from treadle.server.state import ServerState
from treadle.text.framing import Frame, frame_of_text


class Service:
    """One model as the server offers it."""

    def __init__(
        self,
        llm: AsyncLLM,
        settings: ServerSettings,
        state: ServerState | None = None,
        adapters: Mapping[str, ServedAdapter] | None = None,
    ) -> None:
        """`adapters` are those of an earlier service of the same model. They take the place of the settings' own."""
        self.llm = llm
        self.engine = llm.llm_engine
        self.settings = settings
        self.adapters = ServedAdapters(self.engine, adapters or {})
        for module in settings.lora_modules if adapters is None else ():
            self.adapters.load(module)
        if self.engine.front_end.generates:
            self.fingerprint = ServerFingerprint(self.engine, settings)
            self.engine.front_end.chat.prepare(settings.chat_template)
        self.state = state or ServerState(settings)
        # For each call in progress, how many prompts it has.
        self._pending: list[int] = []

    @cached_property
    def text_frame(self) -> Frame:
        return frame_of_text(self.engine.get_tokenizer())

    def close(self) -> None:
        self.llm.shutdown()

    @contextlib.contextmanager
    def admitted(self, num_prompts: int) -> Iterator[None]:
        limit = self.settings.max_pending_requests
        if self.state.is_draining:
            raise ApiError(503, "the server is shutting down")
        if num_prompts > limit:
            raise ApiError(400, f"prompt has {num_prompts} entries, and at most {limit} may be pending", "prompt")
        # The largest call counts as one prompt, so that no call fills the queue by itself.
        pending = [*self._pending, num_prompts]
        if sum(pending) - max(pending) + 1 > limit:
            raise ApiError(429, f"the queue is full, at {limit} requests", headers={"Retry-After": "1"})
        self._pending.append(num_prompts)
        try:
            yield
        finally:
            self._pending.remove(num_prompts)

    def priority(self, asked: int | None, report: Report) -> int:
        if asked and self.engine.args.scheduling_policy != "priority" and not report.is_strict:
            report.ignore("priority")
            return 0
        return asked or 0

    def sampling_params(self, request: GenerationRequest, fields: dict[str, Any]) -> SamplingParams:
        kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
        return self.engine.get_default_sampling_params(**fields, output_kind=kind)

    def make_requests(
        self,
        reply_id: str,
        body: GenerationRequest,
        prompts: list[Any],
        params: SamplingParams,
        report: Report,
        may_be_cut: bool = False,
    ) -> list[Request]:
        """One for each prompt. `may_be_cut` lets `max_tokens` reach past the context."""
        if len(prompts) * max(params.n, params.num_beams) > MAX_SEQUENCES:
            raise InvalidRequestError(f"the prompts times n may be at most {MAX_SEQUENCES}", "n")
        priority = self.priority(body.priority, report)
        may_relax = not (report.is_strict or body.has_strict_format)
        # The Python API stops at the end of the context, but a client has asked for a length that it cannot get.
        asked = 0 if may_be_cut else body.sampling_fields().get("max_tokens") or 0
        prompts_by_id = {f"{reply_id}-{index}": prompt for index, prompt in enumerate(prompts)}
        size = ReplySize(body, self.settings.max_reply_bytes)
        requests = []
        for request in self.engine.front_end.make_requests(
            prompts_by_id, params, priority, may_relax, report.abandoned
        ):
            if report.abandoned.is_set():
                raise ApiError(CLIENT_LEFT, "the client has left")
            if asked > request.rules.max_tokens:
                self._refuse_or_cap(len(request.prompt_token_ids), asked, report)
            for keyword in request.rules.relaxed_keywords:
                report.note(f"schema.{keyword}")
            size.add(request)
            requests.append(request)
        return size.within_limit(requests, report)

    def _refuse_or_cap(self, num_prompt_tokens: int, max_tokens: int, report: Report) -> None:
        if not self.settings.cap_max_tokens:
            context = self.engine.max_model_len
            raise ContextOverflowError(
                f"the prompt's {num_prompt_tokens} tokens and max_tokens={max_tokens} exceed it;"
                " with --cap-max-tokens the server would answer as far as the context goes",
                "max_tokens",
                context=context,
                num_tokens=num_prompt_tokens + max_tokens,
            )
        report.note("max_tokens")
