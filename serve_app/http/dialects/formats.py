"""The fields by which OpenAI's, vLLM's, SGLang's and llama.cpp's clients require a form of the answer."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from coppice import RequestError
from coppice.text.messages import Schema

from ..chat.answers import as_choice, as_grammar, as_json, as_regex
from ..chat.conversation import AnswerForm
from ..limits import shape_of
from .strict import Strict

_ANY_OBJECT = {"type": "object"}
_Maker = Callable[[Any, str], AnswerForm]


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if excess := shape_of(value.encode()).excess():
        raise ValueError(excess)
    return json.loads(value)


SchemaOrItsText = Annotated[Schema | None, BeforeValidator(_parsed)]
Choices = Annotated[list[str], Field(min_length=1)] | None


class Format(Strict):
    """With the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    schema_: Schema | None = Field(None, alias="schema")

    def wanted(self) -> Schema | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise RequestError("response_format", "has the type json_schema and no schema; add one")
        return {"text": None, "json_object": _ANY_OBJECT, "json_schema": self.schema_}[self.type]


class JsonSchema(Strict):
    schema_: Schema | None = Field(None, alias="schema")


class ResponseFormat(Format):
    json_schema: JsonSchema | None = None

    def wanted(self) -> Schema | None:
        self.schema_ = self.json_schema.schema_ if self.json_schema else self.schema_
        return super().wanted()


class StructuredOutputs(Strict):
    UNSUPPORTED: ClassVar = {
        **dict.fromkeys(("structural_tag", "whitespace_pattern"), ()),
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
    }

    json_: SchemaOrItsText = Field(None, alias="json")
    json_object: bool | None = None
    choice: Choices = None
    regex: str | None = None
    grammar: str | None = None


class FormatFields(Strict):
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrItsText = None
    guided_choice: Choices = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    json_schema: SchemaOrItsText = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    def answer_form(self, own: Format | None) -> AnswerForm | None:
        """`own` is the route's own field for it."""
        options = self.structured_outputs or StructuredOutputs.model_construct()
        fields: dict[str, tuple[_Maker, Any]] = {
            "response_format": (as_json, own and own.wanted()),
            "structured_outputs.json": (as_json, options.json_),
            "structured_outputs.json_object": (as_json, _ANY_OBJECT if options.json_object else None),
            "structured_outputs.choice": (as_choice, options.choice),
            "structured_outputs.regex": (as_regex, options.regex),
            "structured_outputs.grammar": (as_grammar, options.grammar),
            "guided_json": (as_json, self.guided_json),
            "guided_choice": (as_choice, self.guided_choice),
            "guided_regex": (as_regex, self.guided_regex),
            "guided_grammar": (as_grammar, self.guided_grammar),
            "json_schema": (as_json, self.json_schema),
            "regex": (as_regex, self.regex),
            "ebnf": (as_grammar, self.ebnf),
            "grammar": (as_grammar, self.grammar),
        }
        given = [name for name, (_, value) in fields.items() if value not in (None, "")]
        if len(given) > 1:
            raise RequestError(given[0], f"and {given[1]} each set the answer's form; leave one out")
        if not given:
            return None
        make, value = fields[given[0]]
        return make(value, given[0])
