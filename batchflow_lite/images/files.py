"""Reading and writing image files."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from batchflow_lite.errors import FileFormatError, check_names
from batchflow_lite.images.geometry import resize

MODES = ("rgb", "grey", "rgba", "raw")
MAX_PIXELS = 80_000_000
#: Pillow knows others too, and opens some of them by running another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_REDUCTIONS = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
#: An optimized GIF has its values renumbered.
_SAVE_OPTIONS: dict[str, Any] = {"JPEG": {"quality": 95}, "WEBP": {"quality": 95}, "GIF": {"optimize": False}}
IN_MEMORY = "The file given as bytes"
_END_OF_JPEG = b"\xff\xd9"


class _Unsupported(Exception):
    """A whole file that cannot be read rightly in this mode."""


def name_of(file: str | Path | bytes) -> str | Path:
    """What messages call a file, which is a path or its content."""
    return IN_MEMORY if isinstance(file, bytes) else file


def read_image(
    file: str | Path | bytes, mode: str, shape: tuple[int, int] | None, is_mask: bool, frame: int | None = None
) -> tuple[np.ndarray, float]:
    """The picture as a viewer shows it, perhaps resized, and its own width over its height. See `ImagesBatch.load`."""
    content, path = file if isinstance(file, bytes) else Path(file).read_bytes(), name_of(file)
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a camera adds previews to an MPO
        if frames > 1 if frame is None else not 0 <= frame < frames:
            raise _Unsupported(f"has {frames} frames or pages. Choose one with frame=, from 0.")
        image.seek(frame or 0)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_plain_jpeg = image.format == "JPEG" and image.mode in ("RGB", "L") and content.endswith(_END_OF_JPEG)
        is_fast = is_plain_jpeg and mode in ("rgb", "grey") and not is_mask
        if mode == "raw":
            pixels = _decode_raw(content, image, is_mask)
        else:
            pixels = _decode_jpeg(content, image, mode, shape) if is_fast else _decode(image, mode)
    except Image.DecompressionBombError:
        raise FileFormatError(f"{path} has more than {MAX_PIXELS:,} pixels, the limit for one image.") from None
    except _Unsupported as error:
        raise FileFormatError(f"{path} {error}") from None
    except UnidentifiedImageError:
        problem = f"not an image in one of the formats {', '.join(_FORMATS)}" if content else "empty"
        raise FileFormatError(f"{path} is {problem}.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise FileFormatError(f"{path} is truncated or damaged: {error}.") from error
    ratio = pixels.shape[1] / pixels.shape[0]
    if shape is not None and shape != pixels.shape[:2]:
        pixels = resize(np.atleast_3d(pixels)[None], shape, is_mask).reshape(*shape, *pixels.shape[2:])
    return pixels[..., None] if mode == "grey" and pixels.ndim == 2 else pixels, ratio


def _decode_jpeg(content: bytes, header: Image.Image, mode: str, shape: tuple[int, int] | None) -> np.ndarray:
    """With OpenCV, which is a fifth faster than Pillow, and at a reduced size if that leaves enough pixels."""
    flags = cv2.IMREAD_COLOR_RGB if mode == "rgb" else cv2.IMREAD_GRAYSCALE
    if shape is not None:
        is_turned = "exif" in header.info and header.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        rows, columns = header.size if is_turned else header.size[::-1]
        spare = min(rows / shape[0], columns / shape[1])
        flags |= next((flag for factor, flag in _REDUCTIONS.items() if factor <= spare), 0)
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise ValueError("it cannot be decoded")
    return pixels


def _decode_raw(content: bytes, image: ImageFile.ImageFile, is_mask: bool) -> np.ndarray:
    """The values that the file stores, which Pillow stretches, inverts or cuts to 8 bits for display."""
    args = image.tile[0].args if image.tile else ""
    layout = str(args[0] if isinstance(args, tuple) else args)
    top = int(args[-1]) if isinstance(args, tuple) and image.tile[0].codec_name.startswith("ppm") else None
    bits = max(getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [8]))
    if len(image.getbands()) > 1 and (";16B" in layout or bits > 8 or (top or 0) > 255):
        if image.format == "TIFF" or image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            raise _Unsupported("has 16-bit colour, which can be read only from an upright PNG or PPM file.")
        wide = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
        if wide is None:
            raise ValueError("it cannot be decoded")
        return wide[..., [0, 3] if layout.startswith("LA") else [2, 1, 0, 3][: len(image.getbands())]]
    pixels = np.array(ImageOps.exif_transpose(image))
    pixels = pixels.astype(np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("="), copy=False)
    if grey := re.fullmatch(r"L;([24]?)(I?)R?", layout):
        return (255 - pixels if grey[2] else pixels) // (255 // (2 ** int(grey[1] or 8) - 1))  # type: ignore[no-any-return]
    if top is not None:
        return np.rint(pixels * (top / (65535 if top > 255 else 255))).astype(pixels.dtype)  # type: ignore[no-any-return]
    if is_mask and image.format == "GIF" and image.mode == "P":
        labels = np.unique(pixels)
        colors = np.reshape(image.getpalette() or [], (-1, 3)).take(labels, 0, mode="clip")
        if (colors == colors[:, :1]).all() and (colors[:, 0] != labels).any():  # GIF writers renumber grey levels
            raise _Unsupported(
                "has a grey palette, so its labels may be the grey levels or the palette's numbers. "
                "Give mode='grey' for the levels, or convert it to PNG."
            )
    return pixels


def _decode(image: Image.Image, mode: str) -> np.ndarray:
    is_wide = image.mode == "I" and image.format == "TIFF"
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        pixels, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if pixels.min() < 0 or pixels.max() > top or is_wide:
            raise _Unsupported("has pixel values whose range is unknown. Pass mode='raw'.")
        image = Image.fromarray(np.rint(pixels * (255 / top)).astype(np.uint8))
    if image.has_transparency_data and mode != "rgba":  # what lies under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("L" if mode == "grey" else mode.upper()))


def as_pillow(pixels: np.ndarray) -> Image.Image:
    """An array of rows, columns and perhaps channels as a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def encode_image(pixels: np.ndarray, suffix: str, is_mask: bool) -> bytes:
    """A file's content. Floats from 0 to 1 become 8 bits, and other values must fit the format as they are."""
    kinds = {suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}
    check_names("image extension", [suffix], kinds)
    if is_mask and kinds[suffix] in ("JPEG", "WEBP", "AVIF"):
        raise ValueError(f"{kinds[suffix]} would change a mask's labels. Use ext='png'.")
    if pixels.dtype not in (np.uint8, np.uint16):
        low, high = pixels.min(), pixels.max()
        is_scaled = pixels.dtype.kind == "f" and not is_mask
        if not 0 <= low <= high <= (1 if is_scaled else 65535) or not (is_scaled or (pixels % 1 == 0).all()):
            expected = "floats from 0 to 1" if is_scaled else "whole numbers from 0 to 65535"
            raise ValueError(f"Expected {expected} to write, found values from {low} to {high}. Scale or clip them.")
        pixels = np.rint(pixels * 255) if is_scaled else pixels
        pixels = pixels.astype(np.uint8 if high <= 255 else np.uint16)
    if not _holds(kinds[suffix], pixels, is_mask):
        raise ValueError(
            f"{kinds[suffix]} cannot hold {pixels.dtype} values of shape {pixels.shape} as they are. "
            "Use ext='png', which holds 16 bits in one channel, or 8 bits in up to four."
        )
    content = io.BytesIO()
    as_pillow(pixels).save(content, kinds[suffix], **_SAVE_OPTIONS.get(kinds[suffix], {}))
    return content.getvalue()


def _holds(kind: str, pixels: np.ndarray, is_mask: bool) -> bool:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.dtype == np.uint16:
        return channels == 1 and kind in ("PNG", "TIFF", "PPM")
    return not is_mask or channels in {"GIF": (1,), "BMP": (1, 3), "PPM": (1, 3)}.get(kind, (1, 2, 3, 4))
