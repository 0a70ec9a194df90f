"""Runs a workload against any OpenAI-compatible server."""

import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from typing import Any

from treadle.bench.workloads import Measurement, Workload
from treadle.errors import TreadleError

_TIMEOUT_SECONDS = 900


class RemoteServer:
    def __init__(self, base_url: str, api_key: str | None = None, stream: bool = True) -> None:
        """Only a stream shows latencies, but reading one takes CPU from a server on the same machine."""
        self._stream = stream
        if not base_url.startswith(("http://", "https://")):
            raise TreadleError(f"the base URL must start with http:// or https://, not {base_url!r}")
        self._url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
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
            latencies = list(clients.map(self._complete, workload.requests))
            seconds = time.perf_counter() - start
        return Measurement(
            seconds,
            workload.num_rated_tokens / seconds,
            first_token_seconds=[first for first, _ in latencies],
            between_token_seconds=[between for _, between in latencies if between is not None],
        )

    def _complete(self, request: tuple[list[int], int]) -> tuple[float, float | None]:
        prompt, count = request
        body = {"model": self._model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        if self._stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        usage: dict[str, Any] = {}
        start, arrivals = time.perf_counter(), []
        with self._open("/completions", body) as response:
            events = (line.removeprefix(b"data: ") for line in response if line.startswith(b"data: {"))
            for chunk in map(json.loads, events if self._stream else [response.read()]):
                usage = chunk.get("usage") or usage
                if chunk.get("choices"):
                    arrivals.append(time.perf_counter())
        # A server that skipped tokens would look faster than it is.
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), count) or not arrivals:
            raise TreadleError(f"asked for {len(prompt)} + {count} tokens, but the server reports {usage}")
        return arrivals[0] - start, (arrivals[-1] - arrivals[0]) / (count - 1) if count > 1 else None

    def _open(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        request = urllib.request.Request(self._url + path, body and json.dumps(body).encode(), self._headers)  # type: ignore[arg-type]
        try:
            response: HTTPResponse = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            raise TreadleError(
                f"{request.full_url} answered {error.code}: {error.read(300).decode(errors='replace')}"
            ) from None
        except urllib.error.URLError as error:
            raise TreadleError(f"cannot reach {request.full_url}: {error.reason}") from None
        return response
