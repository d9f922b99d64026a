"""From an image's file to the size of its grid, and to the patches that the tower takes."""

import hashlib
import io
import struct
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import PIL.ExifTags
import PIL.Image
from PIL.Image import Transpose

from ..errors import RequestError
from .places import Image
from .spec import VisionSpec

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MOST_IMAGE_BYTES = 20 * 2**20
MOST_IMAGE_PIXELS = 8192 * 8192
_MOST_ASPECT = 200  # transformers' processor takes no longer strip
_REMEMBERED = 4096
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_MOST_METADATA_BYTES = 1000  # zlib unpacks no more than about a thousandfold
_TURNS = {  # by EXIF's orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


def _without_large_metadata(png: bytes) -> bytes:
    """Pillow refuses a whole file for a colour profile or a text that unpacks to over 1 MiB. Neither is needed."""
    kept = []
    start, at = 0, len(_PNG_SIGNATURE)
    while at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        end = at + length + 12  # with the length, the kind and the checksum
        if kind in (b"iCCP", b"zTXt", b"iTXt") and length > _MOST_METADATA_BYTES:
            kept.append(png[start:at])
            start = end
        at = end
    return b"".join([*kept, png[start:]])


def _open(file: bytes) -> PIL.Image.Image:
    """This reads the header alone."""
    if file.startswith(_PNG_SIGNATURE):
        file = _without_large_metadata(file)
    return PIL.Image.open(io.BytesIO(file), formats=FORMATS)


def _turn(picture: PIL.Image.Image) -> Transpose | None:
    """Only this tag is read. `ImageOps.exif_transpose` writes the others out again, and fails on a mistyped one."""
    try:
        return _TURNS.get(picture.getexif().get(PIL.ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows a photo whose EXIF data is damaged as it is stored
        return None


def _in_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow scales 16-bit colour as it reads it, but would clip 16-bit grey."""
    if not picture.mode.startswith("I"):
        return picture
    levels = np.asarray(picture)
    grey = (levels >> 8).astype(np.uint8)
    if "transparency" in picture.info:
        grey[levels == picture.info["transparency"]] = 255
    return PIL.Image.fromarray(grey)


def _decode(file: bytes) -> PIL.Image.Image:
    """As a viewer shows it: upright, and on white where it is transparent. Of an animation, the first frame."""
    stored = _open(file)
    stored.load()
    picture = _in_eight_bits(stored)
    if (turn := _turn(stored)) is not None:
        picture = picture.transpose(turn)
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


class ImageReader:
    """Several threads may use it at once. Each `field` names the image in an error."""

    def __init__(self, spec: VisionSpec) -> None:
        # These take seconds to import, which a model with no tower is spared.
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

        self._spec = spec
        self._resized = smart_resize
        self._processor = Qwen2VLImageProcessorPil(
            size={"shortest_edge": spec.least_pixels, "longest_edge": spec.most_pixels},
            patch_size=spec.patch_size,
            merge_size=spec.merge_size,
            temporal_patch_size=1,  # the tower repeats the frame
            **spec.pixel_settings,
        )
        # A client sends every image of a conversation again in each turn, so those that decoded are remembered.
        self._grids: OrderedDict[tuple[str, bytes], tuple[int, int]] = OrderedDict()  # the oldest first
        self._lock = threading.Lock()

    def measure(self, file: bytes, field: str = "image") -> int:
        """How many tokens it will take. This checks the limits, and decodes nothing."""
        if len(file) > MOST_IMAGE_BYTES:
            raise RequestError(field, f"has {len(file)} bytes, and the limit is {MOST_IMAGE_BYTES}; compress it")
        try:
            width, height = _open(file).size
        except PIL.Image.DecompressionBombError:
            raise RequestError(field, f"has more than {MOST_IMAGE_PIXELS} pixels; scale it down") from None
        except Exception:  # Pillow's readers raise errors of many kinds
            raise RequestError(field, f"is not an image in a supported format: {', '.join(FORMATS)}") from None
        size = f"is {width} by {height} pixels"
        if width * height > MOST_IMAGE_PIXELS:
            raise RequestError(field, f"{size}, and the limit is {MOST_IMAGE_PIXELS} in all; scale it down")
        if max(width, height) > _MOST_ASPECT * min(width, height):
            raise RequestError(field, f"{size}; crop it so that one side is at most {_MOST_ASPECT} times the other")
        rows, columns = self._grid(width, height)
        return rows * columns

    def read(self, file: bytes, field: str = "image", tenant: str = "") -> Image:
        """It is decoded to the end, so that a damaged file fails its own request and never reaches a worker."""
        self.measure(file, field)
        digest = hashlib.sha256(file).digest()
        known_as = tenant, digest  # or the time taken would tell that another has sent this file
        grid = self._grids.get(known_as)
        if grid is None:
            try:
                grid = self._grid(*_decode(file).size)
            except Exception:
                raise RequestError(field, "cannot be decoded; send the whole file") from None
        with self._lock:
            self._grids[known_as] = grid
            self._grids.move_to_end(known_as)
            if len(self._grids) > _REMEMBERED:
                self._grids.popitem(last=False)
        return Image(file, digest, *grid)

    def place(self, tokens: Sequence[int], images: Sequence[Image]) -> tuple[list[int], tuple[Image, ...]]:
        """A request's prompt and images, from a prompt that has one image token for each image."""
        mark = self._spec.image_token_id
        if tokens.count(mark) != len(images):
            raise RequestError(
                "prompt",
                f"has {tokens.count(mark)} image tokens for {len(images)} images; "
                "the chat template must write one for each image, and the text none",
            )
        prompt: list[int] = []
        placed: list[Image] = []
        for token in tokens:
            if token == mark:
                placed.append(replace(images[len(placed)], start=len(prompt)))
                prompt += [mark] * placed[-1].tokens
            else:
                prompt.append(token)
        return prompt, tuple(placed)

    def patches(self, image: Image) -> np.ndarray:
        """[patches, channels, pixels] uint8, scaled to its grid. A large photo takes about a second."""
        pixels = np.asarray(_decode(image.file))
        prepared = self._processor(
            pixels, input_data_format="channels_last", do_rescale=False, do_normalize=False, return_tensors="np"
        )
        return prepared["pixel_values"].astype(np.uint8).reshape(-1, pixels.shape[-1], self._spec.patch_size**2)

    def levels(self) -> np.ndarray:
        """[2, channels] float32: what the tower is given for a byte of 0, and for one of 255."""
        side = self._spec.token_side
        pictures = [np.full((side, side, 3), byte, np.uint8) for byte in (0, 255)]
        prepared = self._processor(pictures, input_data_format="channels_last", do_resize=False, return_tensors="np")
        return prepared["pixel_values"].reshape(2, -1, 3, self._spec.patch_size**2)[:, 0, :, 0]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Rows and columns of tokens."""
        spec = self._spec
        height, width = self._resized(height, width, spec.token_side, spec.least_pixels, spec.most_pixels)
        return height // spec.token_side, width // spec.token_side
