"""Runs a workload against any OpenAI-compatible server."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPResponse
from typing import Any, NamedTuple

from treadle.bench.workloads import Measurement, Workload
from treadle.errors import TreadleError

_TIMEOUT_SECONDS = 900
# The most of an error's body that a message quotes.
_MAX_QUOTED_BYTES = 300


class _Reply(NamedTuple):
    """What one request showed."""

    # The seconds to its first token, and the mean seconds between its later ones, if it has any.
    first_token: float
    between_tokens: float | None
    num_cached_tokens: int


class RemoteServer:
    """A client that times workloads on the first model that a server lists."""

    def __init__(self, base_url: str, api_key: str | None = None, stream: bool = True) -> None:
        """Only a stream shows latencies, but reading one takes CPU from a server on the same machine."""
        self._stream = stream
        if not base_url.startswith(("http://", "https://")):
            raise TreadleError(f"the base URL must start with http:// or https://, not {base_url!r}")
        self._url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        with self._open("/models") as response:
            try:
                card = json.load(response)["data"][0]
            except (ValueError, LookupError, TypeError):
                raise TreadleError(f"{self._url}/models lists no model") from None
        self._model: str = card["id"]
        self.max_model_len: int | None = card.get("max_model_len")

    def run(self, workload: Workload) -> Measurement:
        with ThreadPoolExecutor(workload.concurrency) as clients:
            start = time.perf_counter()
            replies = list(clients.map(partial(self._complete, temperature=workload.temperature), workload.requests))
            seconds = time.perf_counter() - start
        return Measurement(
            seconds=seconds,
            tokens_per_second=workload.num_rated_tokens / seconds,
            first_token_seconds=[each.first_token for each in replies],
            between_token_seconds=[each.between_tokens for each in replies if each.between_tokens is not None],
            num_cached_tokens=sum(each.num_cached_tokens for each in replies),
        )

    def _complete(self, request: tuple[list[int], int], temperature: float) -> _Reply:
        prompt, count = request
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": count,
            "temperature": temperature,
            "ignore_eos": True,
        }
        if self._stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        usage: dict[str, Any] = {}
        arrivals = []
        start = time.perf_counter()
        with self._open("/completions", body) as response:
            events = (line.removeprefix(b"data: ") for line in response if line.startswith(b"data: {"))
            for chunk in map(json.loads, events if self._stream else [response.read()]):
                usage = chunk.get("usage") or usage
                if chunk.get("choices"):
                    arrivals.append(time.perf_counter())
        # A server that skipped tokens would look faster than it is.
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), count) or not arrivals:
            raise TreadleError(f"asked for {len(prompt)} + {count} tokens, but the server reports {usage}")
        between_tokens = (arrivals[-1] - arrivals[0]) / (count - 1) if count > 1 else None
        num_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return _Reply(first_token=arrivals[0] - start, between_tokens=between_tokens, num_cached_tokens=num_cached)

    def _open(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self._url + path, data, self._headers)
        try:
            response: HTTPResponse = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            answer = error.read(_MAX_QUOTED_BYTES).decode(errors="replace")
            raise TreadleError(f"{request.full_url} answered {error.code}: {answer}") from None
        except urllib.error.URLError as error:
            raise TreadleError(f"cannot reach {request.full_url}: {error.reason}") from None
        return response
