"""Images and conversations as clients send them."""

import base64
import functools
import io

from PIL import Image, ImageDraw, ImageFont

from tests.images.tiny import picture, save_tiny_vlm


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def encoded(image):
    return base64.b64encode(png(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{encoded(image)}"


def image_part(image, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}


def anthropic_part(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)}}


def text_part(text):
    return {"type": "text", "text": text}


def drawn(word):
    image = Image.new("RGB", (800, 600), "white")
    ImageDraw.Draw(image).text((400, 300), word, "black", ImageFont.load_default(140), anchor="mm")
    return image


FIRST, SECOND, THIRD = (picture(seed=seed) for seed in range(3))


def saved(tmp_path_factory, model_type="idefics3"):
    """A tiny checkpoint's folder, and transformers' view of it."""
    return _saved(tmp_path_factory.getbasetemp() / f"sent-to-{model_type}", model_type)


@functools.cache
def _saved(folder, model_type):
    return folder, save_tiny_vlm(folder, model_type)
