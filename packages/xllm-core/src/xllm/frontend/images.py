"""The images of a request, from a URL or a PIL image to pixels, within limits."""

import base64
import hashlib
import io
import time
from collections.abc import Collection

import httpx
from attrs import frozen
from PIL import Image, ImageOps

from xllm.errors import RequestError, describe

MAX_PIXELS = 64_000_000
MAX_BYTES = 32 * 2**20
_FETCH_SECONDS = 30
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")

Source = str | Image.Image


@frozen
class Picture:
    field: str
    digest: bytes
    image: Image.Image
    """Not decoded yet, since one that is cached never needs to be."""

    @classmethod
    def open(cls, source: Source, field: str, hosts: Collection[str]) -> "Picture":
        if isinstance(source, Image.Image):
            image, data = source, repr(source.size).encode() + _upright_rgb(source).tobytes()
        else:
            data = (
                _inline(source, field)
                if source.startswith("data:")
                else _fetch(source, field, hosts)
            )
            try:
                image = Image.open(io.BytesIO(data), formats=_FORMATS)
            except Image.DecompressionBombError:
                raise RequestError(
                    field, f"the image has more than the limit of {MAX_PIXELS} pixels"
                ) from None
            except Exception:
                raise RequestError(
                    field, f"the image is damaged, or is none of {', '.join(_FORMATS)}"
                ) from None
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise RequestError(
                field,
                f"the image is {image.width} by {image.height}; the limit is {MAX_PIXELS} pixels",
            )
        return cls(field, hashlib.sha256(data).digest(), image)

    def pixels(self) -> Image.Image:
        try:
            return _upright_rgb(self.image)
        except Exception as error:
            raise RequestError(self.field, f"the image is damaged: {describe(error)}") from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: turned as the camera says, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it
        image = image.point(lambda value: value / 256)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _inline(url: str, field: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if header.endswith(";base64"):
            return base64.b64decode(payload)
    except ValueError:
        pass
    raise RequestError(
        field, "a data: URL must have the form data:image/TYPE;base64,DATA with valid base64"
    )


def _fetch(url: str, field: str, hosts: Collection[str]) -> bytes:
    """Redirects are not followed: they could lead to a host that is not allowed."""
    try:
        address, deadline, data = httpx.URL(url), time.monotonic() + _FETCH_SECONDS, bytearray()
        if address.scheme not in ("http", "https") or address.host not in hosts:
            raise RequestError(
                field, "an image must be a data: URL, or come from a host in allowed_image_hosts"
            )
        with httpx.stream(
            "GET", address, headers={"Accept-Encoding": "identity"}, timeout=_FETCH_SECONDS
        ) as response:
            for chunk in response.raise_for_status().iter_raw():
                data += chunk
                if len(data) > MAX_BYTES or time.monotonic() > deadline:
                    raise RequestError(
                        field,
                        f"the image is past the limit of {MAX_BYTES} bytes or {_FETCH_SECONDS} s",
                    )
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise RequestError(field, f"the image could not be fetched: {describe(error)}") from error
    return bytes(data)
