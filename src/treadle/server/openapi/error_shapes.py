"""The schemas of what `ApiError` sends, which take the place of FastAPI's 422."""

from treadle.server.errors import ApiError, speaks_anthropic
from treadle.server.fields import Json
from treadle.server.openapi.shapes import a_field, an_object, reference_to

_EXAMPLES = {
    "4XX": ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json"),
    "5XX": ApiError(503, "the server is shutting down"),
}
_MEANINGS = {
    "4XX": "The request was refused: 400 for a mistake in it, 401 for a missing or wrong key, 404 for an unknown model"
    " or id, 413 for a body that is too large, and 429 while the server is full.",
    "5XX": "The server failed on this request (500), or cannot serve it now (503).",
}


_CAUSE = {
    "message": a_field("string", "This names the cause, for a person to read."),
    "type": a_field("string", "This is the kind of error, such as `invalid_request_error` or `not_found_error`."),
}
_OPENAI_FIELDS = _CAUSE | {
    "param": a_field(["string", "null"], "This names the field at fault, if one is."),
    "code": a_field(["integer", "string"], "This is the HTTP status, or a name such as `context_length_exceeded`."),
}
_DETAILS = an_object(
    "Some errors have this, for a program to act on.",
    {"error_code": a_field("string", "This is a name such as `thread_not_found`.")},
)

ERROR_SCHEMAS = {
    "Error": an_object(
        "An error in OpenAI's form.", {"error": an_object("This says what went wrong.", _OPENAI_FIELDS)}
    ),
    "MessagesError": an_object(
        "An error in Anthropic's form.",
        {
            "type": {"const": "error", "description": "This tells an error from a message."},
            "error": an_object("This says what went wrong.", _CAUSE, {"details": _DETAILS}),
        },
    ),
}


def error_responses(path: str, statuses: list[str]) -> Json:
    schema = reference_to("MessagesError" if speaks_anthropic(path) else "Error")
    return {
        status: {
            "description": _MEANINGS[status],
            "content": {"application/json": {"schema": schema, "example": _EXAMPLES[status].body_for(path)}},
        }
        for status in statuses
    }
