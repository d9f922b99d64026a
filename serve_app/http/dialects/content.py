"""A message's content, which each API sends as a string or as a list of text and image parts."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from coppice.text.chat import Content, Image, joined, without_billing_line

from .bodies import text_of

_IMAGE_TYPES = ("image_url", "input_image", "image")  # in chat completions, Responses and Messages


def image_of(part: dict[str, Any]) -> Image:
    match part:
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"url": str(url)}}:
            return Image(url)
        case {"source": {"media_type": str(media_type), "data": str(data)}}:
            return Image(f"data:{media_type};base64,{data}")
        case {"file_id": str()} | {"source": {"file_id": str()}}:
            return Image(None)
    raise ValueError(f"a part of type {part['type']!r} needs the image's URL or its data")


def _part(part: Any) -> str | Image:
    is_image = isinstance(part, dict) and part.get("type") in _IMAGE_TYPES
    return image_of(part) if is_image else text_of([part])


def system_parts(parts: list[Any]) -> list[Any]:
    """The billing line may start any of them, and is no longer at a start once they are joined."""
    return [kept for part in parts if (kept := without_billing_line(part) if isinstance(part, str) else part)]


def _content(value: Any, info: ValidationInfo) -> Content | None:
    if isinstance(value, list):
        parts = list(map(_part, value))
        return joined(system_parts(parts) if (info.data or {}).get("role") in ("system", "developer") else parts)
    if value is None or isinstance(value, str):
        return value
    raise ValueError("should be a string, or a list of parts")


Parts = Annotated[Any, BeforeValidator(_content)]  # it holds Content or None
