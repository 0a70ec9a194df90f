"""The bodies that the pooling routes accept, under vLLM's names. Ranges are left to PoolingParams."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from treadle.server.fields import Body, Json, Strings, TokenIds, only
from treadle.server.foreign_fields import TEMPLATES, Synonym, renamed

Inputs = str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)]
Documents = Annotated[list[str | Json], Field(fail_fast=True)]


def _instruction(variables: Any) -> Json | None:
    """It is the only variable that a pair's template is given."""
    return variables if isinstance(variables, dict) and variables.keys() <= {"instruction"} else None


# Those of Jina, Voyage, TEI, DashScope, sentence-transformers and earlier releases of vLLM.
_SYNONYMS: dict[str, Synonym] = {
    **dict.fromkeys(("activation", "softmax"), renamed("use_activation")),
    **dict.fromkeys(("normalize", "normalize_embeddings", "normalized"), renamed("use_activation")),
    **dict.fromkeys(("output_dimension", "output_dimensionality", "truncate_dim"), renamed("dimensions")),
    **dict.fromkeys(("task", "task_type"), renamed("input_type")),
    **dict.fromkeys(("embedding_type", "encoding_type"), renamed("encoding_format")),
    "instruct": renamed("instruction"),
    "raw_scores": lambda value: {"use_activation": False} if value else {},
    "top_k": renamed("top_n"),
    "truncation": renamed("truncate"),
}
# What cannot be done, each with the values at which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **TEMPLATES,
    "add_special_tokens": (True,),
    "chat_template_kwargs": ({},),
    "dimensions": (),
    # llama.cpp's choice of a norm. 2 is the usual one.
    "embd_normalize": (2,),
    "embedding_types": (["float"],),
    "instruction": ("",),
    "late_chunking": (False,),
    "lora_request": (),
    "messages": ([],),
    "output_dtype": ("float", "float32"),
    "padding": (False, "do_not_pad"),
    "precision": ("float32",),
    "relevant_spans": ({"mode": "disabled"},),
    "return_embeddings": (False,),
    "return_multivector": (False,),
    "truncation_direction": ("right", "Right"),
}


class PoolingRequest(Body):
    """The fields of every pooling route."""

    synonyms: ClassVar = _SYNONYMS
    unsupported: ClassVar = _UNSUPPORTED
    ignored = frozenset({"metadata", "request_id", "user"})

    model: str | None = None
    cache_salt: str | None = Field(default=None, description="Share cached prefixes only with the same salt.")
    priority: int | None = Field(default=None, description="Lower is sooner, under --scheduling-policy priority.")
    use_activation: bool | None = Field(
        default=None, description="Whether to normalise a vector, or to apply the model's sigmoid or softmax."
    )
    prompt_name: str | None = Field(default=None, description="Put this one of the model's own prompts first.")
    truncate_prompt_tokens: int | None = Field(
        default=None, description="Keep only so many of the first tokens; -1 is the model's length."
    )
    truncate: bool | None = Field(default=None, description="Whether a text that is too long is cut, or refused.")
    truncation_side: Annotated[Any, only("right")] = Field(default=None, description="Only right is supported.")

    @field_validator("truncate", mode="before")
    @classmethod
    def _as_switch(cls, value: Any) -> Any:
        """Cohere and NVIDIA name the side that is cut."""
        if not isinstance(value, str):
            return value
        if value.upper() not in ("END", "NONE"):
            raise ValueError("must be true, false, END or NONE")
        return value.upper() == "END"


class TextsRequest(PoolingRequest):
    """Texts that are each read alone."""

    input: Inputs = Field(description="One text or several, or the model's own ids for them.")
    add_special_tokens: bool | None = Field(
        default=None, description="With false, ids are read even if they lack the model's special tokens."
    )

    @field_validator("input", mode="before")
    @classmethod
    def _without_objects(cls, value: Any) -> Any:
        """Jina's clients may put each text in an object, as they do an image."""
        if not (isinstance(value, list) and value and isinstance(value[0], dict)):
            return value
        if any(isinstance(each, dict) and each.keys() != {"text"} for each in value):
            raise ValueError("may have objects with a text, and with nothing else")
        return [each["text"] if isinstance(each, dict) else each for each in value]


class EmbeddingRequest(TextsRequest):
    """Texts to embed."""

    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, description="Keep only so many of the first values.")
    input_type: str | None = Field(default=None, description="Chooses the model's prompt for a query or a document.")
    embed_dtype: Annotated[Any, only("float32")] = Field(default=None, description="Only float32 is supported.")
    endianness: Annotated[Any, only("little", "native")] = Field(default=None, description="base64 is little-endian.")


class ClassifyRequest(TextsRequest):
    """Texts to classify."""


class PairsRequest(PoolingRequest):
    """Queries and documents. A limit of 0 is none."""

    synonyms: ClassVar = _SYNONYMS | {"chat_template_kwargs": _instruction}

    max_tokens_per_query: int | None = Field(default=None, ge=0, description="A longer query is cut.")
    max_tokens_per_doc: int | None = Field(default=None, ge=0, description="A longer document is cut.")
    instruction: str | None = Field(default=None, description="What makes a document relevant, if the model asks.")


class ScoreRequest(PairsRequest):
    """One query with many documents, or a query for each."""

    queries: str | Strings = Field(
        validation_alias=AliasChoices("queries", "text_1", "data_1", "query"), description="Also text_1 or data_1."
    )
    documents: str | Strings = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items"),
        description="Also text_2, data_2 or items.",
    )


class RerankRequest(PairsRequest):
    """Documents to put in the order of how well they suit a query."""

    without_effect: ClassVar = {"max_chunks_per_doc": (1,)}

    query: str | Json
    documents: str | Documents = Field(description="Strings, or objects with a text.")
    top_n: int | None = Field(default=None, ge=0, description="Return only so many of the best; 0 is all.")
    return_documents: bool | None = Field(default=None, description="True by default.")
    rank_fields: Strings | None = Field(
        default=None, max_length=64, description="The fields of an object that are read, in place of its text."
    )
    max_chunks_per_doc: int | None = Field(default=None, description="Has no effect: a document is never split.")
