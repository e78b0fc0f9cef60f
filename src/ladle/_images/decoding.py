"""Decodes an image file to RGB, applying its EXIF rotation and showing transparency as white."""

import errno

import numpy as np

from ladle._arrays import Array
from ladle._errors import DataError, needs_extra

with needs_extra("images", "ladle.open_images"):
    import cykooz_resizer as resizing
    from PIL import Image, ImageOps, UnidentifiedImageError

# By default Pillow tries every format it knows, and runs Ghostscript for one of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
MAX_PIXELS = 178_956_970  # Pillow's default limit, enforced here since a program may disable it
_ORIENTATION, _SWAPS_SIDES = 0x0112, (5, 6, 7, 8)  # the EXIF tag, and its values that rotate by 90°

Size = tuple[int, int]  # height, width


def decode(path: str, size: Size | None) -> Array:
    """uint8 of shape (3, height, width), resized if a size is given. It need not be contiguous."""
    try:
        image = _load(path, size)
    except Exception as error:  # what a decoder raises for a damaged file is not specified
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise DataError(f"{path} {_describe_failure(error)}") from None
    pixels = image.tobytes("raw", "RGBX")  # Pillow's own layout, so a plain copy
    height, width = size or (image.height, image.width)
    if (width, height) != image.size:
        pixels = _resized(pixels, image.size, (width, height))
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 4)[..., :3].transpose(2, 0, 1)


def _load(path: str, size: Size | None) -> Image.Image:
    Image.init()
    with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if size and image.format in ("JPEG", "MPO"):
            # A JPEG of at least twice the target size decodes faster at a reduced scale.
            is_swapped = image.getexif().get(_ORIENTATION) in _SWAPS_SIDES
            image.draft(None, size if is_swapped else size[::-1])
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    return _as_rgb(image)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("its values are floats or 32-bit integers, which have no fixed range")
        image = Image.fromarray((values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resized(pixels: bytes, before: tuple[int, int], after: tuple[int, int]) -> bytes:
    """Matches Pillow's antialiased bilinear resize to within 1/255, and is several times faster."""
    # Pillow's resize takes nearly as long as decoding. resize_pil reads Pillow's private structs.
    source = resizing.ImageData(*before, resizing.PixelType.U8x4, pixels)
    target = resizing.ImageData(*after, resizing.PixelType.U8x4)
    bilinear = resizing.ResizeAlg.convolution(resizing.FilterType.bilinear)
    resizing.Resizer().resize(source, target, resizing.ResizeOptions(bilinear, use_alpha=False))
    resized: bytes = target.get_buffer()
    return resized


def _describe_failure(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "has vanished, or is a broken link. Put it back, or open the folder again."
    if isinstance(error, Image.DecompressionBombError):
        return f"is too large: it declares over {MAX_PIXELS:,} pixels. Shrink it, or remove it."
    cause = "it is in no known format" if isinstance(error, UnidentifiedImageError) else error
    return f"cannot be read as an image: {cause!s:.200}. Copy or convert it again, or remove it."
