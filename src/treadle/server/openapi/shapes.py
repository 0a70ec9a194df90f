"""Short ways to write a JSON Schema."""

from treadle.server.fields import Json


def an_object(description: str, required: Json, optional: Json | None = None) -> Json:
    properties = required | (optional or {})
    return {"type": "object", "description": description, "properties": properties, "required": list(required)}


def a_list(description: str, items: Json | str) -> Json:
    """`items` is a schema, or the name of a type."""
    return {"type": "array", "description": description, "items": {"type": items} if isinstance(items, str) else items}


def a_field(kind: str | list[str], description: str) -> Json:
    return {"type": kind, "description": description}


def one_of(values: list[str | None], description: str) -> Json:
    return {"enum": values, "description": description}


def or_null(schema: Json) -> Json:
    return schema | {"type": [schema["type"], "null"]}


def reference_to(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}
