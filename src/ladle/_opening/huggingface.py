"""The folders that Hugging Face datasets writes, which hold more than the dataset's own files."""

import json
from collections.abc import Callable, Collection

from ladle._errors import DataError, list_text, source_text
from ladle._formats.format import PARSE_ERRORS, damaged
from ladle._paths import join_path

_SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"


def listed_files(
    folder: str, names: Collection[str], read: Callable[[str], bytes]
) -> list[str] | None:
    """The dataset's files, without those that `map` has cached. None for any other folder."""
    name = _SPLITS if _SPLITS in names else _STATE if _STATE in names else _INFO
    if _SPLITS not in names and _INFO not in names:
        return None
    try:
        keys = json.loads(read(path := join_path(folder, name)))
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
                f"{folder} holds the splits {list_text(map(repr, splits))}, which would be mixed. "
                f"Open one at a time: {source_text(join_path(folder, one))}"
            )
    except (*PARSE_ERRORS, AttributeError) as error:
        raise damaged(path, "Hugging Face datasets", error) from None
    if missing := [one for one in files if one not in names]:
        raise DataError(
            f"{join_path(folder, missing[0])} is missing, though {path} lists it. Copy or save "
            "the dataset again."
        )
    return [join_path(folder, one) for one in files] or None


def _glob_of(split: str, files: list[str]) -> str:
    """Matches no other split, not even one whose name begins with this one's."""
    is_one_file = any(one.endswith(f"-{split}.arrow") for one in files)
    return f"*-{split}.arrow" if is_one_file else f"*-{split}-*-of-*.arrow"
