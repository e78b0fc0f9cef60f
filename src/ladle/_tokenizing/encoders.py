"""A private copy of the user's tokenizer, which turns texts into ids and spans into tokens."""

import abc
import array
import bisect
import copy
import hashlib
import json
import os
import sys
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ladle._arrays import Array
from ladle._tokenizing.words import ID, WordCache, is_byte_level, is_plain_bpe, word_mark
from ladle._user_code import children

Span = tuple[int, int]  # a first character or token, and the end

# A tokenizers.Tokenizer does not say which of its special tokens ends a text.
_END_TOKENS = {
    *("</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>"),
    *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
_PAD_TOKENS = ("<pad>", "<PAD>", "[PAD]", "<|pad|>", "<|padding|>")
_OWN_METHODS = ("__call__", "_encode_plus", "_batch_encode_plus", "_switch_to_input_mode")
_UNSPELLED = 2**32
_PROBE = "a Text, 12.\n  \u00e9\u4e2d"


class Frame(NamedTuple):
    """The ids that go before and after each plain text."""

    before: bytes
    after: bytes


class Encoder(abc.ABC):
    """It pickles. Ids are passed around as the bytes of `ID`s, which are quick to join."""

    digest: str  # of all that decides the ids
    largest_id: int
    pad_id: int
    end_id: int | None
    added_tokens: list[str]

    def __init__(self) -> None:
        self._local = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[bytes]:
        """Without special tokens."""

    @abc.abstractmethod
    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> Iterator[tuple[bytes, list[Span]]]:
        """Also gives, for each span of characters, the tokens that have any of them."""

    @abc.abstractmethod
    def _special_ids(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and after it."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Does what forked workers would otherwise each do."""

    def release(self) -> None:
        """Lets go of all that it can make again."""
        vars(self).update(self.__getstate__(), _local=threading.local())

    def frame(self) -> Frame:
        before, after = self._special_ids()
        if self.end_id is not None and self.end_id not in after:
            after = [*after, self.end_id]
        return Frame(_packed(before), _packed(after))


def encoder_of(tokenizer: Any) -> Encoder:
    library, transformers = sys.modules.get("tokenizers"), sys.modules.get("transformers")
    if transformers and isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        if not hasattr(tokenizer, "is_fast"):  # nor has Mistral's added tokens or a chat template
            raise TypeError(
                f"tokenize cannot use a {type(tokenizer).__name__}. Load Mistral's tokenizers with "
                "AutoTokenizer.from_pretrained(name, mistral_format=False). Or call it in ds.map, "
                "with pad_value=, and save that."
            )
        if tokenizer.is_fast and not _has_own_methods(tokenizer):
            return _RustEncoder(tokenizer.backend_tokenizer, tokenizer)
        return _CalledEncoder(tokenizer)
    if library and isinstance(tokenizer, library.implementations.BaseTokenizer):
        tokenizer = tokenizer._tokenizer  # as in ByteLevelBPETokenizer
    if library and isinstance(tokenizer, library.Tokenizer):
        return _RustEncoder(tokenizer, None)
    advice = " Load it with transformers.AutoTokenizer.from_pretrained."
    if hasattr(tokenizer, "tokenizer"):
        advice = " Pass its .tokenizer."
    elif not isinstance(tokenizer, str | os.PathLike):
        advice = " Call any other in ds.map, with pad_value=, and save that."
    raise TypeError(
        "tokenize takes a tokenizer of transformers or of tokenizers, not "
        f"{type(tokenizer).__name__}.{advice}"
    )


def _has_own_methods(tokenizer: Any) -> bool:
    """Whether it does more than hand the text to its Rust tokenizer, as mBART's does."""
    plain = sys.modules["transformers"].PreTrainedTokenizerFast
    kind = type(tokenizer)
    return any(getattr(kind, name, None) != getattr(plain, name, None) for name in _OWN_METHODS)


def _packed(ids: Sequence[int]) -> bytes:
    return array.array("i", ids).tobytes()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode("utf-8", "surrogatepass")).hexdigest()


def _first(*ids: int | None) -> int:
    return next((one for one in ids if one is not None), 0)


def _random_error(cause: str, fix: str) -> ValueError:
    return ValueError(
        f"This tokenizer has {cause}, so its ids are random and cannot be cached. {fix}, or call "
        "it in ds.map."
    )


def _definition(rust: Any) -> str:
    """Its tokenizer.json, without the truncation and padding that its last call left behind."""
    if getattr(rust.model, "dropout", None):
        raise _random_error("BPE dropout", "Set its model's dropout to None")
    if getattr(rust.model, "alpha", None):
        raise _random_error("Unigram sampling", "Set its model's alpha to None")
    try:
        text: str = rust.to_str()
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(
            f"This tokenizer cannot be copied ({error}). Call it in ds.map, with pad_value=, and "
            "save that."
        ) from None
    return '{"version":"1.0",' + text[text.index('"added_tokens":') :]


def _without_model(definition: str) -> Any:
    return json.loads(definition[: definition.index(',"model":{"type"')] + "}")


def _made_exact(loaded: Any, definition: str) -> Any:
    """For a tokenizer that the library has read from JSON, as it does to copy or unpickle one."""
    from tokenizers import models

    if isinstance(loaded.model, models.Unigram):
        # The library reads the scores' last digits wrongly, and those decide between "g gg" and
        # "gg g".
        model = json.loads(definition)["model"]
        scores = [(token, score) for token, score in model["vocab"]]
        loaded.model = models.Unigram(scores, model["unk_id"], model["byte_fallback"])
    own = {(token["id"], token["content"]) for token in _without_model(definition)["added_tokens"]}
    for number, token in sorted(loaded.get_added_tokens_decoder().items()):
        if (number, token.content) not in own:
            raise ValueError(
                f"This tokenizer's added token {token.content!r} gets another id in any copy, as "
                "happens if it was added before the model was trained or replaced. Save the "
                "tokenizer, and use the one that you load from there."
            )
    return loaded


class _Spellings(NamedTuple):
    """Of the tokens, by id."""

    sizes: Array  # in bytes, if the tokenizer is byte-level
    begins_word: Array


class _RustEncoder(Encoder):
    def __init__(self, rust: Any, wrapper: Any) -> None:
        super().__init__()
        self._definition = text = _definition(rust)
        settings = _without_model(text)
        self.added_tokens = [token["content"] for token in settings["added_tokens"]]
        self._around = before, after = _ids_around(rust)
        vocabulary = rust.get_vocab(with_added_tokens=False)
        self._is_byte_level = is_byte_level(settings)
        self._word_mark = word_mark(settings, rust.model, vocabulary)
        added = [token["id"] for token in settings["added_tokens"]]
        self.largest_id = max([0, *vocabulary.values(), *added, *before, *after])
        if wrapper is None:
            self._splits_special = rust.encode_special_tokens
            special = {t["content"]: t["id"] for t in settings["added_tokens"] if t["special"]}
            self.end_id = after[-1] if after else _end_id(special)
            self.pad_id = _first(*map(special.get, _PAD_TOKENS), self.end_id)
        else:
            self._splits_special, self.end_id = wrapper.split_special_tokens, wrapper.eos_token_id
            self.pad_id = _first(wrapper.pad_token_id, self.end_id)
        self.digest = _digest(hashlib.sha256(text.encode()).hexdigest(), self._splits_special)
        self._rust: Any = None
        self._known_spellings: _Spellings | None = None
        self._borrowed: tuple[Any, dict[str, int]] | None = rust, vocabulary

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(["_rust", "_known_spellings", "_borrowed"])

    def _copy(self) -> Any:
        if children.is_child:  # each core has a process, and the library's threads may be lost
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if self._rust is None:
            from tokenizers import Tokenizer

            rust = _with_same_model(self._borrowed[0]) if self._borrowed else None
            rust = rust or _made_exact(Tokenizer.from_str(self._definition), self._definition)
            rust.encode_special_tokens = self._splits_special
            rust.post_processor = None  # which would take the spaces out of the offsets
            self._rust = rust
        return self._rust

    def prepare(self) -> None:
        self._copy()
        if self._is_byte_level or self._word_mark:
            self._spellings()

    def _special_ids(self) -> tuple[list[int], list[int]]:
        return self._around

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        if not self._word_mark:
            return self._encode(texts)
        if not hasattr(self._local, "words"):
            self._local.words = WordCache(self._spellings().begins_word)
        words: WordCache = self._local.words
        return words.encode(texts, self._encode)

    def _encode(self, texts: Sequence[str]) -> list[bytes]:
        return [_packed(one.ids) for one in self._encodings(texts, has_offsets=False)]

    def _encodings(self, texts: Sequence[str], *, has_offsets: bool) -> Iterable[Any]:
        rust = self._copy()
        if threading.current_thread() is threading.main_thread() and not children.is_child:
            # A batch would start the library's threads, after which the user's forks can hang.
            return map(rust.encode, texts)
        return list((rust.encode_batch if has_offsets else rust.encode_batch_fast)(texts))

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> Iterator[tuple[bytes, list[Span]]]:
        if not self._is_byte_level:
            yield from map(_by_offsets, self._encodings(texts, has_offsets=True), spans)
            return
        for text, ids, own in zip(texts, self.encode(texts), spans, strict=True):
            tokens = self._by_sizes(text, ids, own)
            yield _by_offsets(self._copy().encode(text), own) if tokens is None else (ids, tokens)

    def _by_sizes(self, text: str, ids: bytes, spans: Sequence[Span]) -> list[Span] | None:
        """Needs no offsets. None if the tokens do not spell out this text."""
        ends, size = self._spellings().sizes[np.frombuffer(ids, ID)].cumsum(), len(text)
        edges = [edge for span in spans for edge in span]
        if not text.isascii():
            if not unicodedata.is_normalized("NFC", text):
                return None
            *edges, size = (len(text[:edge].encode()) for edge in [*edges, size])
        if not len(ends) or ends[-1] != size:
            return None
        firsts = ends.searchsorted(edges[::2], "right").tolist()
        return list(zip(firsts, (ends.searchsorted(edges[1::2]) + 1).tolist(), strict=True))

    def _spellings(self) -> _Spellings:
        if self._known_spellings is None:
            sizes, rust = np.zeros(self.largest_id + 1, np.int64), self._copy()
            begins_word, model = np.zeros(len(sizes), bool), rust.model
            vocabulary = self._borrowed[1] if self._borrowed else rust.get_vocab(False)
            ids = np.fromiter(vocabulary.values(), np.int64)
            sizes[ids] = np.fromiter(map(len, vocabulary), np.int64)  # a character for each byte
            begins_word[ids] = np.array(list(vocabulary), "U1") == (self._word_mark or " ")
            for number, token in rust.get_added_tokens_decoder().items():
                sizes[number], begins_word[number] = len(token.content.encode()), False
            # Tokens that do not spell out their text get a size with which no text adds up.
            if not is_plain_bpe(model):
                sizes[:] = _UNSPELLED
            elif model.unk_token in vocabulary:
                sizes[vocabulary[model.unk_token]] = _UNSPELLED
            self._known_spellings = _Spellings(sizes, begins_word)
        return self._known_spellings


def _with_same_model(rust: Any) -> Any:
    """A copy that saves loading the model again. None if its added tokens get other ids."""
    other = type(rust)(rust.model)
    if rust.normalizer is not None:
        other.normalizer = rust.normalizer
    if rust.pre_tokenizer is not None:
        other.pre_tokenizer = rust.pre_tokenizer
    added = sorted(rust.get_added_tokens_decoder().items())
    other.add_tokens([token for _, token in added])
    return other if repr(sorted(other.get_added_tokens_decoder().items())) == repr(added) else None


def _by_offsets(encoding: Any, spans: Sequence[Span]) -> tuple[bytes, list[Span]]:
    tokens, offsets = range(len(encoding)), encoding.offsets
    found = [
        (
            bisect.bisect_right(tokens, first, key=lambda token: offsets[token][1]),
            bisect.bisect_left(tokens, end, key=lambda token: offsets[token][0]),
        )
        for first, end in spans
    ]
    return _packed(encoding.ids), found


def _ids_around(rust: Any) -> tuple[list[int], list[int]]:
    from tokenizers import Tokenizer, models

    if rust.post_processor is None:
        return [], []
    found = rust.post_processor.process(Tokenizer(models.WordLevel({"a": 0}, "a")).encode("a"))
    at = found.special_tokens_mask.index(0)
    return found.ids[:at], found.ids[at + 1 :]


def _end_id(special: dict[str, int]) -> int | None:
    if len(names := sorted(_END_TOKENS & special.keys())) > 1:
        raise ValueError(
            f"Any of {names} could be this tokenizer's end token. Name it: transformers."
            f"PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token={names[0]!r})."
        )
    return special[names[0]] if names else None


class _CalledEncoder(Encoder):
    """For a transformers tokenizer with Python code of its own."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        if (getattr(tokenizer, "sp_model_kwargs", None) or {}).get("enable_sampling"):
            raise _random_error("SentencePiece sampling", "Load it without enable_sampling")
        self._definition = _definition(tokenizer.backend_tokenizer) if tokenizer.is_fast else None
        self._tokenizer = copy.deepcopy(tokenizer)
        vocabulary = sorted(tokenizer.get_vocab().items())
        self.largest_id = max(number for _, number in vocabulary)
        self.end_id, added = tokenizer.eos_token_id, tokenizer.added_tokens_decoder
        self.pad_id = _first(tokenizer.pad_token_id, self.end_id)
        self.added_tokens = [token.content for token in added.values()]
        model = getattr(tokenizer, "sp_model", None)
        self.digest = _digest(
            type(tokenizer).__qualname__,
            self._definition or vocabulary,
            sorted(map(repr, added.items())),
            list(getattr(tokenizer, "bpe_ranks", ())),
            model and model.serialized_model_proto(),
            _settings(tokenizer.init_kwargs),
            _settings(vars(tokenizer)),
            self._called(_PROBE)["input_ids"],
        )

    def _called(self, texts: str | list[str], **options: bool) -> Any:
        if children.is_child:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if not hasattr(self._local, "tokenizer"):  # a call changes its state
            own = copy.deepcopy(self._tokenizer)
            if self._definition:
                _made_exact(own.backend_tokenizer, self._definition)
            self._local.tokenizer = own
        return self._local.tokenizer(texts, verbose=False, **options)

    def prepare(self) -> None:
        """It is ready."""

    def _special_ids(self) -> tuple[list[int], list[int]]:
        whole, inner = list(self._called(_PROBE)["input_ids"]), self._ids(_PROBE)
        places = [at for at in range(len(whole)) if whole[at : at + len(inner)] == inner]
        if not inner or not places:
            raise ValueError(
                f"This tokenizer gives {whole} for {_PROBE!r}, and {inner} without its special "
                "tokens, so ladle cannot tell which those are. Call it in ds.map, and save that."
            )
        return whole[: places[0]], whole[places[0] + len(inner) :]

    def encode(self, texts: Sequence[str]) -> list[bytes]:
        return [_packed(self._ids(text)) for text in texts]

    def _ids(self, text: str) -> list[int]:
        return list(self._called(text, add_special_tokens=False)["input_ids"])

    def encode_spans(
        self, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> Iterator[tuple[bytes, list[Span]]]:
        """There may be no offsets, so an edge is where the ids of the text up to it differ."""
        for text, own in zip(texts, spans, strict=True):
            ids, found = self._ids(text), []
            for first, end in own:
                before, through = self._ids(text[:first]), self._ids(text[:end])
                shared = common_length(through, ids)
                if shared < len(through):  # the next token spans the edge
                    shared += 1
                found.append((common_length(before, ids), shared))
            yield _packed(ids), found


def common_length(these: Sequence[object], others: Sequence[object]) -> int:
    pairs = enumerate(zip(these, others, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(these), len(others)))


def _settings(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """The plain ones, such as do_lower_case, but for where its files are."""
    return sorted(
        (name, value)
        for name, value in values.items()
        if isinstance(value, bool | int | float | str) and not name.endswith(("_file", "_path"))
    )
