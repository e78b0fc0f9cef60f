"""A JPEG's markers, which say whether it may be decoded smaller or in part."""

from typing import NamedTuple

_BASELINE, _SCAN, _METADATA = 0xC0, 0xDA, 0xE1  # the last is for EXIF and XMP
_DCT_FRAMES = {_BASELINE, 0xC1, 0xC2, 0xC9, 0xCA}  # with Huffman or arithmetic coding
_HIERARCHICAL = {0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE}
_FRAMES = _DCT_FRAMES | _HIERARCHICAL | {0xC3, 0xCB}  # the last two are lossless
_WITHOUT_LENGTH = {0x00, 0x01, 0xFF, *range(0xD0, 0xDA)}
START = b"\xff\xd8"


class Markers(NamedTuple):
    kind: int  # the first frame's marker
    frame: int  # where it begins
    scan: int  # where the first scan begins
    has_metadata: bool

    @property
    def is_scalable(self) -> bool:
        """libjpeg ignores the scale for a lossless JPEG, and so writes past the smaller buffer
        that Pillow or simplejpeg has made for it."""
        return self.kind in _DCT_FRAMES


def find_markers(data: bytes) -> Markers | None:
    """None if it has no frame and scan. Stray bytes are skipped as libjpeg skips them, so that both
    find the same frame."""
    at, frame, has_metadata = len(START), 0, False
    while 0 < (at := data.find(b"\xff", at)) < len(data) - 10:
        marker = data[at + 1]
        if marker == _SCAN:
            return Markers(data[frame + 1], frame, at, has_metadata) if frame else None
        if marker in _WITHOUT_LENGTH:
            at += 1
            continue
        if marker in _FRAMES and not frame:
            frame = at
        has_metadata = has_metadata or marker == _METADATA
        at += 2 + max(data[at + 2] << 8 | data[at + 3], 2)
    return None


def unsupported_kind(data: bytes) -> str | None:
    """What kind of JPEG it is, if that is one which the decoders lack."""
    if not data.startswith(START) or not (markers := find_markers(data)):
        return None
    if markers.kind in _HIERARCHICAL:
        return "hierarchical"
    if markers.kind == 0xCB:
        return "lossless, arithmetic-coded"
    return None if (bits := data[markers.frame + 4]) == 8 else f"{bits}-bit"


def top_lines(data: bytes, markers: Markers, height: int, used: int) -> tuple[int, bytes]:
    """A copy that declares a smaller height, since the library cannot decode a region.

    The decoder then warns of the rest. Ignoring that is safe for a complete file with one scan.
    """
    lines, frame = (used // 16 + 2) * 16, markers.frame  # colour is interpolated
    has_all_components = data[frame + 9] == data[markers.scan + 4]
    has_one_scan = markers.kind == _BASELINE and has_all_components
    if lines >= height or not has_one_scan or not data.endswith(b"\xff\xd9"):
        return height, data
    return lines, b"".join(
        [data[: frame + 5], lines.to_bytes(2, "big"), memoryview(data)[frame + 7 :]]
    )
