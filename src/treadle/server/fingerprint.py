"""The `system_fingerprint` of a server's answers."""

import hashlib
import threading
import time

from treadle.api.llm_engine import LLMEngine
from treadle.executor.infer_engine import FINGERPRINT_DIGITS
from treadle.executor.machine import yield_to_other_threads
from treadle.server.settings import ServerSettings

# How long after the start a request may still be kept waiting for it.
_WAIT_SECONDS = 3.0
# Hashing larger weights takes longer than loading them, so their first answers do not wait at all.
_MOST_BYTES_TO_WAIT_FOR = 500e6


class ServerFingerprint:
    """It is worked out in the background, since files that have never been hashed have to be read whole for it."""

    def __init__(self, engine: LLMEngine, settings: ServerSettings) -> None:
        self._value: str | None = None
        self._is_awaited = engine.infer_engine.weight_bytes <= _MOST_BYTES_TO_WAIT_FOR
        self._deadline = time.monotonic() + (_WAIT_SECONDS if self._is_awaited else 0)
        self._thread = threading.Thread(target=self._work_out, args=(engine, settings), daemon=True)
        self._thread.start()

    def get(self, adapter_digest: bytes | None = None) -> str | None:
        """None while it is not known. It may wait, so it must not be called on the event loop."""
        self._thread.join(max(0.0, self._deadline - time.monotonic()))
        if self._value is None or adapter_digest is None:
            return self._value
        digest = hashlib.sha256(self._value.encode() + adapter_digest).hexdigest()
        return self._value[:-FINGERPRINT_DIGITS] + digest[:FINGERPRINT_DIGITS]

    def _work_out(self, engine: LLMEngine, settings: ServerSettings) -> None:
        if not self._is_awaited:
            yield_to_other_threads()
        template = settings.chat_template
        if template is not None:
            # It may be the name of one of the model's own.
            template = engine.get_tokenizer().get_chat_template(template)
        self._value = engine.fingerprint(
            template, settings.chat_template_kwargs, settings.tool_call_parser, settings.ignore_unsupported_tools
        )
