"""Keeps steps short in time, so that a long prompt does not freeze the streams beside it."""

_SECONDS_WHILE_DECODING = 0.5
# Nobody is waiting for a next token, but a new request waits for the step to end.
_SECONDS_OTHERWISE = 1.0
# Smaller steps are bound by reading the weights, and say little about the cost of a token.
_LEAST_MEASURED_TOKENS = 16
_FIRST_TOKENS = 64


class Pacer:
    def __init__(self) -> None:
        self._seconds_per_token = _SECONDS_OTHERWISE / _FIRST_TOKENS

    def target_tokens(self, anyone_decoding: bool) -> int:
        return int((_SECONDS_WHILE_DECODING if anyone_decoding else _SECONDS_OTHERWISE) / self._seconds_per_token)

    def observe(self, num_tokens: int, num_sequences: int, seconds: float) -> None:
        if num_tokens - num_sequences >= _LEAST_MEASURED_TOKENS - 1:
            self._seconds_per_token = seconds / num_tokens
