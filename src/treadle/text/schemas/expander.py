"""Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`, so that all that holds for one value can be seen together."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.text.schemas.alternative import Alternative, Part
from treadle.text.schemas.audit import Audit
from treadle.text.schemas.keywords import ALL_TYPES, Schema, read_keywords
from treadle.text.schemas.references import References

_ANYTHING = [Alternative()]
_NOTHING: list[Alternative] = []
_NULL = Alternative().with_keywords(type=frozenset({"null"}))
# What stands in for a schema that cannot be found. It may have declared any property.
_UNKNOWN = [Alternative().with_keywords(additionalProperties=True)]


def _agree(first: Alternative, second: Alternative) -> bool:
    """Whether they take the same branch of every `oneOf` that both are in."""
    return all(first.branches.get(union, branch) == branch for union, branch in second.branches.items())


class Expander:
    """Turns the schemas of one document into lists of alternatives. It does not look into properties or items."""

    def __init__(self, root: Mapping[str, Any], audit: Audit) -> None:
        self._root = root
        self._audit = audit
        self._references = References(root)
        # Both have schemas by their ids.
        self._expanded: dict[int, list[Alternative]] = {}
        self._in_progress: set[int] = set()

    def expand(self, schemas: Iterable[Schema]) -> list[Alternative]:
        """The ways in which a value can satisfy all these schemas."""
        return self._product(self._factors(schemas))

    def identify(self, schemas: Iterable[Schema]) -> tuple[int, ...]:
        """A key that lists of schemas share if they differ only in annotations, and in references on the way."""
        return tuple(map(id, self._factors(schemas)))

    def allows_anything(self, schema: Schema) -> bool:
        return not self._factors([schema])

    def _factors(self, schemas: Iterable[Schema]) -> list[list[Alternative]]:
        # Not with `map`, since Python 3.12 allows only a few hundred nested calls that pass through C.
        expanded = [self._expand_one(schema) for schema in schemas]
        factors = {id(factor): factor for factor in expanded if factor is not _ANYTHING}
        return list(factors.values())

    def _product(self, factors: list[list[Alternative]]) -> list[Alternative]:
        product, *others = factors or [_ANYTHING]
        for factor in others:
            product = [first.joined(second) for first in product for second in factor if _agree(first, second)]
        return product

    def _expand_one(self, schema: Schema) -> list[Alternative]:
        if isinstance(schema, bool):
            return _ANYTHING if schema else _NOTHING
        if id(schema) in self._in_progress:
            raise ValueError("a $ref leads back to itself, with no object or array in between")
        if id(schema) not in self._expanded:
            self._in_progress.add(id(schema))
            self._expanded[id(schema)] = self._expand_anew(schema)
            self._in_progress.remove(id(schema))
        return self._expanded[id(schema)]

    def _expand_anew(self, schema: Mapping[str, Any]) -> list[Alternative]:
        keywords = read_keywords(schema, self._audit)
        # In this order the properties are written: inherited ones, the schema's own, and those of a variant.
        factors = self._referenced(keywords, schema) + self._factors(keywords.pop("allOf", ()))
        unions = self._unions(keywords, schema)
        if "not" in keywords:
            unions += self._negation(keywords.pop("not"))
        rest_of_properties = keywords.pop("unevaluatedProperties", None)
        rest_of_items = keywords.pop("unevaluatedItems", None)
        if keywords:
            factors.append([Alternative((Part(keywords),))])

        alternatives = self._product(factors + unions)
        if rest_of_properties is not None:
            alternatives = [self._with_rest_of_properties(each, rest_of_properties) for each in alternatives]
        if rest_of_items is not None:
            alternatives = [self._with_rest_of_items(each, rest_of_items) for each in alternatives]
        # OpenAPI's way to allow null.
        if schema.get("nullable") is True and alternatives is not _ANYTHING:
            return [*alternatives, _NULL]
        return alternatives

    def _referenced(self, keywords: dict[str, Any], schema: Mapping[str, Any]) -> list[list[Alternative]]:
        """Like the next two methods, it returns factors. It takes the keywords that it has dealt with."""
        factors = []
        for keyword in ("$dynamicRef", "$recursiveRef"):
            if keywords.pop(keyword, None):
                self._audit.give_up(keyword)
                factors.append(_UNKNOWN)
        if "$ref" not in keywords:
            return factors
        reference = keywords.pop("$ref")
        target = self._references.resolve(reference, schema)
        if target is None:
            reason = f"points to {reference}, which does not exist in the schema"
            # Without it, nothing would be left to enforce.
            if schema is self._root and not keywords:
                raise ValueError(f"$ref {reason}")
            self._audit.give_up("$ref", reason)
            return [_UNKNOWN]
        return factors + self._factors([target])

    def _unions(self, keywords: dict[str, Any], schema: Mapping[str, Any]) -> list[list[Alternative]]:
        factors = []
        if "anyOf" in keywords:
            branches = [self._expand_one(branch) for branch in keywords.pop("anyOf")]
            factors.append([alternative for branch in branches for alternative in branch])
        if "oneOf" in keywords:
            factors.append(
                [
                    alternative.joined(Alternative(branches={id(schema): index}))
                    for index, branch in enumerate(keywords.pop("oneOf"))
                    for alternative in self._expand_one(branch)
                ]
            )
        match schema.get("discriminator"):
            # Pydantic leaves a tag that has a default out of `required`, and yet cannot do without it.
            case {"propertyName": str(tag)} if factors:
                factors.append([Alternative().with_keywords(required=[tag])])
        return factors

    def _negation(self, schema: Schema) -> list[list[Alternative]]:
        """Only whole types can be ruled out. Zod writes `"not": {}` for a value that must be absent."""
        types = ALL_TYPES
        for alternative in self._expand_one(schema):
            is_whole_types = all(part.keywords.keys() == {"type"} for part in alternative.parts)
            # No grammar for numbers leaves out the integers.
            keeps_fractions_alone = "integer" in alternative.types and "fraction" not in alternative.types
            if not is_whole_types or keeps_fractions_alone or alternative.branches:
                self._audit.give_up("not")
                return []
            types -= alternative.types
        return [] if types == ALL_TYPES else [[Alternative().with_keywords(type=types)]]

    def _with_rest_of_properties(self, alternative: Alternative, rest: Schema) -> Alternative:
        if alternative.all("additionalProperties"):
            return alternative
        return alternative.with_keywords(
            properties=dict.fromkeys(alternative.declared, True),
            patternProperties=dict.fromkeys(alternative.name_patterns, True),
            additionalProperties=rest,
        )

    def _with_rest_of_items(self, alternative: Alternative, rest: Schema) -> Alternative:
        length = max(map(len, alternative.all("prefixItems")), default=0)
        if alternative.all("items"):
            return alternative
        return alternative.with_keywords(prefixItems=[True] * length, items=rest)
