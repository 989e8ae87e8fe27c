"""Decodes colour and depth images, and raises an error that names any invalid file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from jaxtyping import Float, Num, UInt8, UInt16
from PIL import ExifTags, Image, ImageOps

from gsvln.preprocess.config import CAPTURE_UNITS_PER_M
from gsvln.preprocess.sources.files import ScanFiles

DEPTH_UNITS_PER_M = 4000  # Matterport3D's depth unit.
MAX_PIXELS = 12_288 * 6144  # Exceeds the 11K resolution of 360° cameras.
SATURATED_DEPTH = 65_535  # Sensors and renderers write this for the sky.
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
MAX_BLACK_LEVEL = 2  # JPEG compression can raise an image of zeros to this level, out of 255.


def decode_colour(files: ScanFiles, name: str, width: int, height: int) -> UInt8[np.ndarray, "height width 3"]:
    """Decode the image `name` to RGB, apply its EXIF orientation, and resize it to `width` × `height`."""
    with _open_image(files, name, files.read_bytes(name)) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS
        image_width, image_height = image.size[::-1] if is_transposed else image.size
        if image_width * height != image_height * width:
            raise files.make_error(name, f"is {image_width}×{image_height}, not in the proportions of {width}×{height}")
        if image.mode in ("I", "F"):
            raise files.make_error(name, "has 32-bit pixels, whose white level is unknown")
        image.draft("RGB", (height, width) if is_transposed else (width, height))  # JPEG decodes faster downscaled.
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # `convert` would clip 16-bit values instead of scaling them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.asarray(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR))


def decode_depth(files: ScanFiles, name: str, content: bytes) -> UInt16[np.ndarray, "height width"]:
    """Decode the `content` of the 16-bit image `name`, with zero where depth was not measured."""
    with _open_image(files, name, content) as image:
        _validate_16_bit(files, name, image)
        ImageOps.exif_transpose(image, in_place=True)
        depth = np.asarray(image)
    return depth * (depth != SATURATED_DEPTH)


def is_float_format(name: str) -> bool:
    """Return whether the file `name` stores floating-point depth."""
    return name.lower().endswith((".exr", ".npy"))


def decode_float_depth(files: ScanFiles, name: str, content: bytes) -> Float[np.ndarray, "height width"]:
    """Decode the `content` of the .exr or .npy file `name`, with zero where depth was not measured."""
    is_exr = name.lower().endswith(".exr")
    try:
        depth = np.squeeze(_decode_exr(files, name, content) if is_exr else np.load(io.BytesIO(content)))
    except (OSError, ValueError, EOFError, RuntimeError, IndexError, MemoryError) as error:
        raise files.make_error(name, "is truncated or corrupt") from error
    if depth.ndim != 2 or depth.dtype.kind != "f":
        raise files.make_error(name, f"is not one channel of floats (got {depth.dtype} with shape {depth.shape})")
    is_measured = (depth > 0) & (depth < np.finfo(np.float16).max)
    return np.where(is_measured, depth, 0).astype(np.float32)


def decode_equirect_depth(files: ScanFiles, name: str, content: bytes) -> Num[np.ndarray, "height width"]:
    """Decode the `content` of a capture's depth file `name` in its native unit, with zero where not measured."""
    decode = decode_float_depth if is_float_format(name) else decode_depth
    depth = decode(files, name, content)
    height, width = depth.shape
    if width != 2 * height:
        raise files.make_error(name, f"is {width}×{height}, not twice as wide as high")
    if not depth.any():
        raise files.make_error(name, "contains no valid depth")
    return depth


def get_default_units_per_m(name: str) -> int:
    """Return the documented unit of a capture's depth file: metres for floats, and millimetres for a PNG."""
    return 1 if is_float_format(name) else CAPTURE_UNITS_PER_M


def validate_not_black(files: ScanFiles, name: str, colour: UInt8[np.ndarray, "*pixels 3"]) -> None:
    """Raise an error that names the file `name` if the whole panorama `colour` is black."""
    if colour.max() <= MAX_BLACK_LEVEL:
        raise files.make_error(name, "belongs to an entirely black panorama")


def validate_image(files: ScanFiles, name: str, is_depth: bool) -> None:
    """Raise `UserError` if the image `name` is missing, truncated or corrupt. This is much faster than decoding."""
    content = files.read_bytes(name)
    if is_float_format(name):
        decode_float_depth(files, name, content)
        return
    with _open_image(files, name, content) as image:
        if is_depth:
            _validate_16_bit(files, name, image)
        if image.format == "PNG":
            image.verify()  # Checks the chunks' CRCs.
        else:
            image.draft("L", (1, 1))
            image.load()


def _decode_exr(files: ScanFiles, name: str, content: bytes) -> Float[np.ndarray, "height width"]:
    """Return the depth, which renderers write as Z, as the only channel, or as identical colour channels."""
    import OpenEXR

    min_corner, max_corner = OpenEXR.File(io.BytesIO(content), header_only=True).header()["dataWindow"]
    if np.prod(max_corner.astype(np.int64) - min_corner + 1) > MAX_PIXELS:
        raise files.make_error(name, f"has more than the limit of {MAX_PIXELS:,} pixels")
    all_channels = OpenEXR.File(io.BytesIO(content), separate_channels=True).channels()
    channels = {key: channel.pixels for key, channel in all_channels.items() if key != "A"}
    z_channels = [pixels for key, pixels in channels.items() if key.rpartition(".")[2] == "Z"]
    depth, *duplicates = z_channels or channels.values()
    if not all(np.array_equal(depth, duplicate, equal_nan=True) for duplicate in duplicates):
        raise files.make_error(name, f"has the channels {', '.join(channels)}, which differ. Keep only the depth")
    return depth


def _validate_16_bit(files: ScanFiles, name: str, image: Image.Image) -> None:
    if image.mode != "I;16":
        raise files.make_error(name, f"is not a 16-bit depth image (its mode is {image.mode})")


@contextmanager
def _open_image(files: ScanFiles, name: str, content: bytes) -> Iterator[Image.Image]:
    """Open `content`, and convert decoding errors inside the block to `UserError`."""
    try:
        with Image.open(io.BytesIO(content)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise files.make_error(name, f"has more than the limit of {MAX_PIXELS:,} pixels") from error
    except (OSError, SyntaxError) as error:
        raise files.make_error(name, "is truncated or corrupt") from error
