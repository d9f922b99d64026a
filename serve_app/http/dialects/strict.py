"""The base of every model of a request's JSON, and the types that several of them have."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetCoreSchemaHandler, ValidationError

from ..errors import ApiError

ToolName = Annotated[str, Field(pattern=r'^[^\s<>"\\]{1,256}$')]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [value] if value else []
    return value


StopStrings = Annotated[
    Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], Field(max_length=64)] | None,
    BeforeValidator(_listed),
]


def _stop_at_first_error(schema: Any) -> None:
    """Throughout one of pydantic's schemas. Otherwise a list of a million wrong items makes a million errors."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_error(part)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")
    # Fields that would change the output and are not honoured, with the values that ask for nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(f"{part!s:.80}" for part in first["loc"])
            message = first["msg"].removeprefix("Value error, ")
            sent = f", not {first['input']!r:.80}" if first["type"] == "literal_error" else ""
            raise ApiError(400, f"{field or 'the body'}: {message}{sent}", field or None) from None

    def unsupported_field(self) -> str | None:
        """The first that is set, here or in an object of options within."""
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value is not None and value not in self.UNSUPPORTED[name]:
                return name
        for name, value in vars(self).items():
            if isinstance(value, Strict) and (inner := value.unsupported_field()):
                return f"{name}.{inner}"
        return None
