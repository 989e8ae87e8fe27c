"""Renders the HTML templates, and encodes images as data URLs so that a page is one file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jaxtyping import UInt8
from PIL import Image

from gsvln.shared.files import write_atomically

RgbImage = UInt8[np.ndarray, "height width 3"]


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render the template `template_name` of this package with the variables `context`, and write it to `path`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(environment.get_template(template_name).render(context), "utf-8")


def encode_jpeg_url(pixels: RgbImage, quality: int = 85) -> str:
    """Return a data URL of `pixels` as a JPEG of `quality`."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality, optimize=True)
    return encode_data_url("image/jpeg", buffer.getvalue())


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return a base64 data URL of `content`, whose MIME type is `media_type`."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
