"""The images of a request, from a URL or a PIL image to pixels, within limits."""

import base64
import io
import math
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import httpx
from attrs import frozen
from PIL import ExifTags, Image

from xllm.backend import ceil_div
from xllm.errors import RequestError, describe

MAX_PIXELS = 64_000_000
MAX_WEBP_PIXELS = 25_000_000
"""WebP's decoder needs four times the memory of the others."""
MAX_SIDE = 2**16
MAX_BYTES = 32 * 2**20
KEPT_PIXELS = 2**24
"""A larger image is shrunk as it is decoded. No supported model looks at more."""

_FETCH_SECONDS = 30
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_STRIP_ROWS = 64
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

Source = str | Image.Image


@frozen
class ImageSource:
    """A URL or a PIL image, and the field of the request that holds it."""

    field: str
    source: Source

    def read(self, hosts: Collection[str]) -> "ImageFile":
        if isinstance(self.source, Image.Image):
            return ImageFile(self.field, self.source)
        if self.source.startswith("data:"):
            return ImageFile(self.field, _inline(self.source, self.field))
        return ImageFile(self.field, _fetch(self.source, self.field, hosts))


@frozen
class ImageFile:
    """An image that is not decoded yet. Its methods may need much memory while they run."""

    field: str
    content: bytes | Image.Image

    def to_bytes(self) -> bytes:
        """As a file. A PIL image becomes an uncompressed one, of the same `pixels`."""
        if isinstance(self.content, bytes):
            return self.content
        file = io.BytesIO()
        self.pixels().save(file, "BMP")
        return file.getvalue()

    def size(self) -> tuple[int, int]:
        """The width and height that `pixels` will have, from the header alone."""
        image = self._open()
        factor = _shrink_factor(image)
        width = ceil_div(image.width, factor)
        height = ceil_div(image.height, factor)
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)

    def pixels(self) -> Image.Image:
        """In RGB as a viewer shows it: turned as the camera says, and on white if transparent."""
        image = self._open()
        turn = _UPRIGHT.get(_orientation(image))
        try:
            if isinstance(self.content, bytes) and _shrink_factor(image) == 2:
                image.draft(None, (image.width // 2, image.height // 2))  # JPEG can decode at half
            image = _to_rgb(image)
        except Exception as error:
            raise RequestError(self.field, f"the image is damaged: {describe(error)}") from error
        return image if turn is None else image.transpose(turn)

    def _open(self) -> Image.Image:
        image = self._parse(self.content) if isinstance(self.content, bytes) else self.content
        is_webp = isinstance(self.content, bytes) and image.format == "WEBP"
        limit = MAX_WEBP_PIXELS if is_webp else MAX_PIXELS
        if not 0 < image.width * image.height <= limit or max(image.size) > MAX_SIDE:
            size = f"{image.width} by {image.height}"
            problem = f"the image is {size}; the limit is {limit} pixels, and {MAX_SIDE} a side"
            raise RequestError(self.field, problem)
        if image is self.content:
            image.load()  # some formats, such as TIFF, turn themselves upright as they load
        return image

    def _parse(self, data: bytes) -> Image.Image:
        try:
            return Image.open(io.BytesIO(data), formats=_FORMATS)
        except Image.DecompressionBombError:
            problem = f"the image has more than the limit of {MAX_PIXELS} pixels"
        except Exception:
            problem = f"the image is damaged, or is none of {', '.join(_FORMATS)}"
        raise RequestError(self.field, problem)


def _shrink_factor(image: Image.Image) -> int:
    return math.ceil(math.sqrt(image.width * image.height / KEPT_PIXELS))


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # viewers ignore damaged metadata too
        exif = Image.Image.getexif(image)  # PNG's own method would decode the pixels
        return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    """Converted and shrunk a strip at a time, so that there is never a second copy at full size."""
    factor = _shrink_factor(image)
    result = Image.new("RGB", (ceil_div(image.width, factor), ceil_div(image.height, factor)))
    for top, strip in _strips(image, _STRIP_ROWS * factor):
        result.paste(_on_white(strip).reduce(factor), (0, top // factor))
    return result


def _strips(image: Image.Image, rows: int) -> Iterator[tuple[int, Image.Image]]:
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # converting would clip it
        image = image.point(lambda value: value / 256)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _inline(url: str, field: str) -> bytes:
    header, _, payload = url.partition(",")
    if header.endswith(";base64"):
        with suppress(ValueError):
            return base64.b64decode(payload)
    problem = "a data: URL must have the form data:image/TYPE;base64,DATA with valid base64"
    raise RequestError(field, problem)


def _fetch(url: str, field: str, hosts: Collection[str]) -> bytes:
    try:
        address = httpx.URL(url)
        if address.scheme not in ("http", "https") or address.host not in hosts:
            problem = "an image must be a data: URL, or come from a host in allowed_image_hosts"
            raise RequestError(field, problem)
        return _download(address, field)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise RequestError(field, f"the image could not be fetched: {describe(error)}") from error


def _download(address: httpx.URL, field: str) -> bytes:
    """Redirects are not followed: they could lead to a host that is not allowed."""
    deadline = time.monotonic() + _FETCH_SECONDS
    headers = {"Accept-Encoding": "identity"}
    data = bytearray()
    with httpx.stream("GET", address, headers=headers, timeout=_FETCH_SECONDS) as response:
        for chunk in response.raise_for_status().iter_raw():
            data += chunk
            if len(data) > MAX_BYTES or time.monotonic() > deadline:
                problem = f"the image is past the limit of {MAX_BYTES} bytes or {_FETCH_SECONDS} s"
                raise RequestError(field, problem)
    return bytes(data)
