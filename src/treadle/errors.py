"""The errors that Treadle raises on purpose. Each message is one line that names the cause."""


class TreadleError(Exception):
    """The base of them all."""


class ConfigError(TreadleError, ValueError):
    """The engine's arguments are wrong, or ask for more than the machine has."""


class CheckpointError(TreadleError, ValueError):
    """A model cannot be found, read or run."""


class InvalidRequestError(TreadleError, ValueError):
    """A request was refused before it was scheduled. `parameter` names the field at fault, if one is."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class ContextOverflowError(InvalidRequestError):
    """A request needs at least `num_tokens`, and the context holds fewer."""

    def __init__(self, message: str, parameter: str | None = None, *, context: int = 0, num_tokens: int = 0) -> None:
        super().__init__(message, parameter)
        self.context = context
        self.num_tokens = num_tokens


class TooManyImagesError(InvalidRequestError):
    """A conversation has more images than `limit_mm_per_prompt` allows."""


class EngineStateError(TreadleError, RuntimeError):
    """The engine cannot do this now: it is closed, it has failed, or it has unfinished requests."""
