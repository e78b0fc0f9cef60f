"""Recognises formats that ladle cannot read, so that they are refused by name, not served raw."""

import contextlib
import io
import pickletools
import re
from typing import NoReturn

from ladle._errors import DataError, argument, is_command_line
from ladle._formats.folders import ListingRules, Rank
from ladle._formats.format import DataFile
from ladle._formats.text_options import TO_TABS, double_colons

_CONVERT = "Load it with {}, and save the arrays with np.save."
_AUDIO = "Open it, or its folder, with ladle.open_audio."
_IMAGE = "Open its folder with ladle.open_images."
_UNPACK = "Decompress it first."
_DECODE = "Read it with {}, in a dataset for ladle.wrap or into .npy files."
_VIDEO = "a video", "Open its folder with ladle.open_videos(folder, frames=16)."
_NIFTI = "the header of a NIfTI pair", "Save it as one .nii file, with nibabel."
_DICOM = "a DICOM file", _DECODE.format("pydicom")
_TO_PARQUET = "Load it with {}, and save it as Parquet."

# The start of a file, its name in a message, and what to do.
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer", "Download its data with `git lfs pull`."),
    (rb"(RIF[FX]|RF64)....WAVE", "a WAV file", _AUDIO),
    (
        rb"fLaC[\0\x80]\0\0\x22|OggS\0\x02|ID3[\x02-\x04]\0\0[\0-\x7f]{4}[A-Z]{3}",
        "an audio file",
        _AUDIO,
    ),
    (rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff...(JFIF|Exif)|RIFF....WEBP|GIF8[79]a", "an image", _IMAGE),
    (
        rb"(II\*\0\x08\0\0\0|MM\0\*\0\0\0\x08)(?!\0\0)|\0\0\0.ftyp(avif|heic|mif1)",
        "an image",
        _IMAGE,
    ),
    (rb"\0\0\0.ftypM4A", "an M4A audio file", _AUDIO),
    (rb"\0\0\0.ftyp", "an MP4 or QuickTime video", _VIDEO[1]),
    (rb"\x1aE\xdf\xa3.{0,40}(webm|matroska)", "a WebM or Matroska video", _VIDEO[1]),
    (rb"RIFF....AVI |FLV\x01.\0\0\0\x09", *_VIDEO),
    (rb"FORM....AIF[FC]", "an audio file", _AUDIO),
    (rb".{344}ni1\0|....ni2\0\r\n\x1a\n", *_NIFTI),
    (rb".{128}DICM\x02\0", *_DICOM),
    (rb"NRRD000\d", "an NRRD file", _DECODE.format("SimpleITK")),
    (rb"SIMPLE  = +[TF]", "a FITS file", _DECODE.format("astropy")),
    (
        rb"ply\r?\nformat |LASF.{20}\x01[\0-\x04]",
        "a point cloud",
        _DECODE.format("Open3D or laspy"),
    ),
    (rb"Obj\x01.{0,400}avro\.", "an Avro file", _TO_PARQUET.format("fastavro")),
    (rb"%PDF-\d\.\d", "a PDF file", "Extract its text or images first."),
    (rb"FEA1\0\0\0\0", "a Feather 1 file", "Write it again with pyarrow.feather.write_feather."),
    (rb"CDF[\x01\x02\x05][\0\xff]", "a netCDF 3 file", "Convert it with `nccopy -k nc4`."),
    (rb"MATLAB 5\.0 MAT", "a MATLAB 5 file", _CONVERT.format("scipy.io.loadmat")),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT.format("sqlite3")),
    (rb"GGUF[\x01-\x03]\0\0\0", "a GGUF model", _CONVERT.format("gguf")),
    (rb"TNTIDX\0\0", "a legacy fairseq index", 'Preprocess again with "--dataset-impl mmap".'),
    (rb"\xfd7zXZ\0|BZh[1-9]1AY&SY", "compressed by xz or bzip2", _UNPACK),
    (rb"\s*<(!DOCTYPE html|html)\b", "a web page", "Its download probably failed: try again."),
]
_SIGNATURE = re.compile(b"|".join(b"(?:%s)" % one[0] for one in _SIGNATURES), re.S)
_TFRECORD = "a TFRecord file", _CONVERT.format("tf.data.TFRecordDataset")
_PICKLE = "a pickle, which ladle never runs", "If you trust it: " + _CONVERT.format("pickle")
_COMPRESSED = ".zst", ".lz4"
_BY_SUFFIX = {
    (".tfrecord", ".tfrecords"): _TFRECORD,
    (".pkl", ".pickle"): _PICKLE,
    _COMPRESSED: ("compressed by zstd or LZ4", _UNPACK),
}
_ORC = "an ORC file", _TO_PARQUET.format("pyarrow.orc")
_MEDIA_BY_SUFFIX = {
    (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".mpg", ".mpeg", ".wmv"): _VIDEO,
    (".3gp", ".ts", ".mts", ".m2ts", ".ogv"): _VIDEO,
    (".mp3", ".m4a", ".aac", ".ogg", ".opus", ".aif", ".aiff"): ("an audio file", _AUDIO),
    (".tif", ".tiff", ".bmp", ".gif", ".webp", ".avif", ".jp2"): ("an image", _IMAGE),
    (".dcm",): _DICOM,
    (".mha",): ("a MetaImage file", _DECODE.format("SimpleITK")),
    (".grib", ".grib2"): ("a GRIB file", "Load it with xarray and cfgrib, and save it as Zarr."),
    (".orc",): _ORC,
    (".lance",): ("a Lance file", _TO_PARQUET.format("lance.dataset")),
    (".mds",): ("a MosaicML shard", _DECODE.format("streaming")),
    (".mdb",): ("an LMDB database", _DECODE.format("lmdb")),
}
_MEDIA_SUFFIXES = tuple(one for some in _MEDIA_BY_SUFFIX for one in some)
_MEDIA_SUFFIXES += (".nrrd", ".fits", ".ply", ".las", ".laz", ".avro")
SUFFIXES: tuple[str, ...] = (".wav", ".flac", ".jpg", ".jpeg", ".png")
SUFFIXES += tuple(one for some in _BY_SUFFIX if some != _COMPRESSED for one in some)
LISTING = ListingRules(SUFFIXES, Rank.FOREIGN)
MEDIA_LISTING = ListingRules(_MEDIA_SUFFIXES, Rank.MEDIA)
SUFFIXES += _MEDIA_SUFFIXES


def refuse_by_signature(file: DataFile) -> None:
    """Runs before the formats, since a Git LFS pointer has the name of the file it stands for."""
    if _SIGNATURE.match(file.head):
        refuse(file, *next(one[1:] for one in _SIGNATURES if re.match(one[0], file.head, re.S)))


def refuse_by_guess(file: DataFile) -> None:
    """For a file that no format has recognised."""
    if _is_tfrecord(file):
        refuse(file, *_TFRECORD)
    if _is_pickle(file):
        refuse(file, *_PICKLE)
    if file.head.startswith(b"ORC") and file.read(file.size - 4, 3) == b"ORC":
        refuse(file, *_ORC)
    dtype = file.given_dtype
    may_be_tokens = dtype is not None and dtype.itemsize == 1
    if dtype is None and b"\0" not in file.head and double_colons(file.head):
        refuse(file, "delimited by '::'", TO_TABS.format("::"))
    if not may_be_tokens and (delimiter := _csv_delimiter(file.head)):
        option = argument("format_options", {"delimiter": delimiter})
        if file.may_be_raw:
            option = f"only {option}"
        raw = _raw_advice(file)
        raise DataError(f"{file.path} is a CSV file. To read it as one, pass {option}.{raw}")
    for suffixes, (what, advice) in (_BY_SUFFIX | _MEDIA_BY_SUFFIX).items():
        # With a dtype, a suffix alone refuses nothing: the file may well hold raw values.
        if file.path.lower().endswith(suffixes) and not file.may_be_raw:
            refuse(file, what, advice)


def refuse(file: DataFile, what: str, advice: str) -> NoReturn:
    if advice == _IMAGE and is_command_line():
        advice = "Pass its folder, with --mode RGB."
    if advice == _VIDEO[1] and is_command_line():
        advice = "Pass its folder, with --frames 16."
    if advice == _AUDIO and is_command_line():
        advice = "Pass its folder, with --rate 16000."
    advice += _raw_advice(file)
    raise DataError(f"{file.path} is {what}, and ladle cannot read that. {advice}")


def _raw_advice(file: DataFile) -> str:
    if not file.may_be_raw:
        return ""
    return f" To serve its bytes as they are, pass {argument('offset')}."


def _is_tfrecord(file: DataFile) -> bool:
    """A record starts with its length, and that length's masked CRC-32C."""
    if not 0 < int.from_bytes(file.head[:8], "little") < 2**32:
        return False
    crc = 0xFFFFFFFF
    for byte in file.head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ 0x82F63B78 if crc & 1 else crc >> 1
    crc ^= 0xFFFFFFFF
    return file.head[8:12] == (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def _is_pickle(file: DataFile) -> bool:
    """Only lists the opcodes. Raw values seldom start with several valid ones."""
    count = 0
    if re.match(rb"\x80[\x02-\x05]", file.head):
        with contextlib.suppress(ValueError, DeprecationWarning):
            for _ in pickletools.genops(io.BytesIO(file.head)):
                count += 1
    # joblib puts an array's bytes in the middle of its pickle, where the listing stops.
    return (count > 2 and file.read(file.size - 1, 1) == b".") or count > 12


def _csv_delimiter(head: bytes) -> str | None:
    if not re.fullmatch(rb"(\xef\xbb\xbf)?[\t\r\n -~]*", head):
        return None
    lines = head.splitlines()[:-1]
    counts = {one: {line.count(one.encode()) for line in lines} for one in ",;\t"}
    fitting = (one for one, each in counts.items() if len(each) == 1 and each != {0})
    return next(fitting, None) if len(lines) > 1 else None
