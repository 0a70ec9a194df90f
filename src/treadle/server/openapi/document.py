"""Completes FastAPI's document for one server, with examples that its models can answer."""

from treadle.server.catalog.abilities import is_made_for, routes_for
from treadle.server.catalog.catalog import Catalog
from treadle.server.catalog.listed import ListedModel
from treadle.server.fields import Json
from treadle.server.openapi.error_shapes import ERROR_SCHEMAS, error_responses
from treadle.server.openapi.operations import GROUPS, Operation
from treadle.server.openapi.reply_shapes import REPLY_SCHEMAS
from treadle.server.openapi.shapes import reference_to
from treadle.server.report import IGNORED_HEADER

_INTRODUCTION = (
    "Open a route, and press **Execute** to send its example or **Schema** to see its fields. Null counts as absent,"
    f" and a field that has no effect is named in the reply's `{IGNORED_HEADER}` header."
)
_NO_MODEL = "**No model on this server can serve this route.**"
_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "This is the server's `--api-key`."},
    "x-api-key": {
        "type": "apiKey",
        "in": "header",
        "name": "x-api-key",
        "description": "Anthropic's clients send the same key in this header. One of the two is enough.",
    },
}
# The parameters of paths and queries that name a model.
_MODEL_PARAMETERS = ("name", "model")
_USUAL_FIELDS = ("model", "input", "prompt", "max_output_tokens", "max_tokens", "temperature", "stream")
_HEALTH = "/health"


def complete(document: Json, catalog: Catalog) -> Json:
    paths: Json = {}
    for group in GROUPS:
        for route, operation in group.operations.items():
            method, path = route.split()
            # Some routes are there only under a flag.
            if generated := document["paths"].get(path, {}).get(method.lower()):
                presented = _present(generated, path, operation, _model_for(operation, catalog))
                paths.setdefault(path, {})[method.lower()] = presented | {"tags": [group.name]}
    # A route that has no entry there comes last, as FastAPI made it.
    for path, methods in document["paths"].items():
        paths[path] = methods | paths.get(path, {})

    schemas = document["components"]["schemas"]
    requests = {name: _in_reading_order(each) for name, each in schemas.items() if "ValidationError" not in name}
    components = {"schemas": requests | REPLY_SCHEMAS | ERROR_SCHEMAS}
    document = document | {
        "info": document["info"] | {"description": _overview(catalog)},
        "tags": [{"name": group.name, "description": group.description} for group in GROUPS],
        "paths": paths,
        "components": components,
    }
    if catalog.settings.api_key:
        components["securitySchemes"] = _SECURITY_SCHEMES
        document["security"] = [{name: []} for name in _SECURITY_SCHEMES]
        paths[_HEALTH]["get"]["security"] = []
    return document


def _in_reading_order(schema: Json) -> Json:
    """The order of inheritance would put a chat's `messages` after forty other fields."""
    fields = schema["properties"]
    first = {name: fields[name] for name in (*schema.get("required", ()), *_USUAL_FIELDS) if name in fields}
    return schema | {"properties": first | fields}


def _overview(catalog: Catalog) -> str:
    usable = (model for model in catalog.models if not model.fault)
    lines = [f"- `{model.name}` answers on {', '.join(routes_for(model.abilities))}." for model in usable]
    return "\n".join([_INTRODUCTION, "", *lines])


def _model_for(operation: Operation, catalog: Catalog) -> ListedModel | None:
    ability = operation.ability
    usable = [each for each in catalog.models if not each.fault]
    if operation.needs_chat_template:
        usable = [each for each in usable if each.has_chat_template]
    if ability:
        able = [each for each in usable if ability in each.abilities]
        usable = [each for each in able if is_made_for(ability, each.abilities)] or able
    return next(iter(usable), None)


def _present(generated: Json, path: str, operation: Operation, model: ListedModel | None) -> Json:
    presented: Json = generated | {"summary": operation.summary, "responses": _responses(path, operation)}
    if model is None:
        presented["summary"] += " (no model here)"
        presented["description"] = f"{_NO_MODEL}\n\n{generated['description']}"
    if body := generated.get("requestBody"):
        name = {"model": model.name} if model and operation.names_model else {}
        examples = {title: {"value": name | value} for title, value in operation.examples.items()}
        content = {kind: each | {"examples": examples} for kind, each in body["content"].items()}
        presented["requestBody"] = body | {"content": content}
    if model and "parameters" in generated:
        presented["parameters"] = [
            each | {"example": model.name} if each["name"] in _MODEL_PARAMETERS else each
            for each in generated["parameters"]
        ]
    return presented


def _responses(path: str, operation: Operation) -> Json:
    content = {kind: {"schema": {"type": "string"}} for kind in operation.media_types}
    if operation.schema:
        content["application/json"] = {"schema": reference_to(operation.schema)}
    errors = error_responses(path, ["5XX"] if path == _HEALTH else ["4XX", "5XX"])
    return {"200": {"description": operation.reply, "content": content}, **errors}
