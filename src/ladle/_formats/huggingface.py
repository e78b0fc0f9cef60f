"""The folders that Hugging Face datasets writes, which hold more than the dataset's own files."""

import json

from ladle._errors import DataError, list_text, source_text
from ladle._formats.folders import Folder, ListingRules
from ladle._formats.format import PARSE_ERRORS, damaged
from ladle._paths import join_path

_SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"
_MAX_JSON_BYTES = 2**26


def _claim_dataset(folder: Folder) -> None:
    """Lists the dataset's files, without those that `map` has cached."""
    names = {*folder.files, *folder.subfolders}
    if _SPLITS not in names and _INFO not in names:
        return
    name = next(one for one in (_SPLITS, _STATE, _INFO) if one in names)
    path = join_path(folder.path, name)
    try:
        with folder.system.open(path) as (file, stream):
            keys = json.loads(stream.read(min(file.size, _MAX_JSON_BYTES)))
        splits = list(keys.get("splits") or ()) if name != _STATE else []
        if name == _STATE:
            files = [str(one["filename"]) for one in keys["_data_files"]]
        else:
            files = [
                one for one in names if one.endswith(".arrow") and not one.startswith("cache-")
            ]
        if len(splits) > 1 and (name == _SPLITS or files):
            one = splits[0] if name == _SPLITS else _glob_of(splits[0], files)
            raise DataError(
                f"{folder.path} holds the splits {list_text(map(repr, splits))}, which would be "
                f"mixed. Open one at a time: {source_text(join_path(folder.path, one))}"
            )
    except (*PARSE_ERRORS, AttributeError) as error:
        raise damaged(path, "Hugging Face datasets", error) from None
    if missing := [one for one in files if one not in names]:
        raise DataError(
            f"{join_path(folder.path, missing[0])} is missing, though {path} lists it. Copy or "
            "save the dataset again."
        )
    if files:
        folder.claim(files)


LISTING = ListingRules(visit=_claim_dataset)


def _glob_of(split: str, files: list[str]) -> str:
    """Matches no other split, not even one whose name begins with this one's."""
    is_one_file = any(one.endswith(f"-{split}.arrow") for one in files)
    return f"*-{split}.arrow" if is_one_file else f"*-{split}-*-of-*.arrow"
