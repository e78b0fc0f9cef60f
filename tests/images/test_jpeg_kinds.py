import base64
import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import ladle
from ladle.transforms import CenterCrop, RandomResizedCrop, Resize

DOWN, ACROSS = np.mgrid[:48, :64]
SMOOTH = np.dstack([ACROSS * 4, DOWN * 5, ACROSS + DOWN]).astype("u1")
# SMOOTH, through jpegtran -arithmetic. No Python library writes this coding.
ARITHMETIC = base64.b64decode(
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAAMCAgMCAgMDAwMEAwMEBQgFBQQEBQoHBwYIDAoMDAsKCwsNDhIQDQ4RDgsL"
    "EBYQERMUFRUVDA8XGBYUGBIUFRT/2wBDAQMEBAUEBQkFBQkUDQsNFBQUFBQUFBQUFBQUFBQUFBQUFBQUFBQUFBQUFBQU"
    "FBQUFBQUFBQUFBQUFBQUFBQUFBT/yQARCAAwAEADASIAAhEBAxEB/8wACgAQEAUBEBEF/9oADAMBAAIRAxEAPwD/AO3n"
    "IgVggLnn7fFvkAPM8HjSZTmQjsvEUEH3BkL/AFGBcOAjnDQdHQVCWmTnLgvuky8efL5UycfXZ330vM5xFeCP39XvzUvC"
    "vhq3m3verIR84r49u/CE4MKo1ye060OUYEm1JNwViFNwiBRrZdEDOBZgkiBwlZmD/wAqX1BJqjMrTg78ACcrVCP+tySI"
    "n+4j9CT/AE0SUL1i+n0ee5Me6D7dvOi0OabAXt4LQrG/IHaBc9+UsSZogFXaOQsPXYA6LksPpS27x11GjxhUb+yesBts"
    "S4B/5Azya/xBQegDfe0ph0Xg9953xQTA/9k="
)


def by_pillow(mode, **options):
    Image.fromarray(SMOOTH).convert(mode).save(stream := io.BytesIO(), "JPEG", **options)
    return stream.getvalue()


LOSSLESS = imagecodecs.jpeg8_encode(SMOOTH, lossless=True)
KINDS = {
    "lossless": LOSSLESS,
    "lossless grey": imagecodecs.jpeg8_encode(SMOOTH[..., 0].copy(), lossless=True),
    "lossless, after fill bytes": LOSSLESS[:2] + b"\xff\xff" + LOSSLESS[2:],
    # A parser that gave the restart marker a length would skip the real frame.
    "lossless, after a restart marker": LOSSLESS[:2] + b"\xff\xd0\0\x40" + LOSSLESS[2:],
    "arithmetic": ARITHMETIC,
    "cmyk": by_pillow("CMYK"),
    "progressive": by_pillow("RGB", progressive=True),
    "baseline, after fill bytes": b"\xff\xd8\xff\xff" + by_pillow("RGB")[2:],
}
PATHS = {
    "size": (6, None),
    "resize": (None, Resize((12, 16))),
    "resized crop": (None, RandomResizedCrop(5)),
    "crop": (None, CenterCrop(2)),
}


def served(data, mode, size, transform):
    first = by_pillow("RGB")
    ds = ladle.open(np.array([first, data], object)).decode_images("data", size, mode)
    return ladle.Loader(ds, 1, transform=transform, workers=0)[1]["data"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_kind_of_jpeg_is_scaled_and_cropped_as_its_pixels_are(kind, mode):
    with Image.open(io.BytesIO(KINDS[kind])) as image:
        image.convert("RGB").save(pixels := io.BytesIO(), "PNG")
    for path in PATHS.values():
        got, expected = (served(one, mode, *path) for one in (KINDS[kind], pixels.getvalue()))
        np.testing.assert_allclose(got, 1.0 * expected, atol=0 if "lossless" in kind else 8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["RGB", "L", "unchanged"])
def test_every_kind_of_jpeg_is_refused_if_it_is_cut_short(kind, mode):
    for path in PATHS.values():
        for end in (30, len(KINDS[kind]) // 2, -20):
            with pytest.raises(ladle.DataError, match=r"row 1 .*cannot be read"):
                served(KINDS[kind][:end], mode, *path)


DEEP = SMOOTH.astype("u2") * 16
UNSUPPORTED = {
    "12-bit": imagecodecs.jpeg8_encode(DEEP, bitspersample=12),
    "16-bit": imagecodecs.jpeg8_encode(DEEP, lossless=True, bitspersample=16),
    "hierarchical": by_pillow("RGB").replace(b"\xff\xc0", b"\xff\xc5"),
    "lossless, arithmetic-coded": LOSSLESS.replace(b"\xff\xc3", b"\xff\xcb"),
}


@pytest.mark.parametrize("kind", UNSUPPORTED)
@pytest.mark.parametrize("mode", ["RGB", "L", "unchanged"])
def test_a_kind_of_jpeg_that_cannot_be_decoded_is_named(kind, mode):
    for path in PATHS.values():
        with pytest.raises(ladle.DataError, match=f"row 1 .*is a {kind} JPEG"):
            served(UNSUPPORTED[kind], mode, *path)
