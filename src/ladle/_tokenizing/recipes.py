"""Turns rows of text, or of conversations, into the values that the cache stores."""

import abc
import hashlib
import re
import reprlib
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from ladle._arrays import Array, DType
from ladle._tokenizing.chats import BadRow, chat_of
from ladle._tokenizing.encoders import Encoder, Span
from ladle._tokenizing.templates import Template
from ladle._tokenizing.words import ID

# Part of each cache entry's name. It must change with the entries' layout, and with any change to
# the ids or labels that a row gets.
VERSION = 5
_DATE_CALLS = re.compile(r"""strftime_now\s*\(\s*(?:(["'])(.*?)\1\s*\))?""")
_DATE_ALIAS = re.compile(r"=\s*strftime_now\b(?!\s*(\(|is\b))")
_TOOL_FIELDS = {"tools", "chat_template_kwargs", "chat_template_kwargs/tools"}
_TRIAL_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "f",
            "description": "",
            "parameters": {"type": "object", "properties": {}, "required": []},
        },
    }
]

Row = Sequence[Any]  # the values of a recipe's fields


class Recipe(abc.ABC):
    """It pickles, and threads may share it."""

    has_labels = True

    def __init__(self, encoder: Encoder, fields: Sequence[str], *settings: object) -> None:
        self.encoder, self.fields = encoder, fields
        identity = ascii((VERSION, type(self).__name__, encoder.digest, settings))
        self.digest = hashlib.sha256(identity.encode()).hexdigest()

    @property
    def dtype(self) -> DType:
        """As stored. With labels, the sign says whether a token has one."""
        narrow = np.dtype(np.int16 if self.has_labels else np.uint16)
        return narrow if self.encoder.largest_id <= np.iinfo(narrow).max else ID

    @abc.abstractmethod
    def prepared(self, row: Row) -> tuple[str, list[Span]]:
        """The text to tokenise, and the spans of it that get labels. It may raise BadRow."""

    def encoded(self, texts: Sequence[str], spans: Sequence[list[Span]]) -> list[bytes]:
        """Each row's values, as `ID`s."""
        return [one.tobytes() for one in self._labelled(texts, spans)]

    def _labelled(self, texts: Sequence[str], spans: Sequence[list[Span]]) -> Iterator[Array]:
        for data, tokens in self.encoder.encode_spans(texts, spans):
            ids = np.frombuffer(data, ID)
            values = ~ids
            for first, end in tokens:
                values[first:end] = ids[first:end]
            yield values


class Texts(Recipe):
    has_labels = False

    def __init__(self, encoder: Encoder, fields: Sequence[str]) -> None:
        self._frame = encoder.frame()
        super().__init__(encoder, fields, self._frame)

    def prepared(self, row: Row) -> tuple[str, list[Span]]:
        return _text(row[0], self.fields[0]), []

    def encoded(self, texts: Sequence[str], spans: Sequence[list[Span]]) -> list[bytes]:
        return [b"".join(self._framed(ids)) for ids in self.encoder.encode(texts)]

    def _framed(self, ids: bytes) -> tuple[bytes, bytes, bytes]:
        """A text that spells out its own start or end token does not get a second one."""
        before, after = self._frame
        before = b"" if ids.startswith(before) else before
        return before, ids, b"" if ids.endswith(after) else after


class Completions(Texts):
    """A prompt and its completion are one text, of which the completion gets labels."""

    has_labels = True

    def prepared(self, row: Row) -> tuple[str, list[Span]]:
        prompt, completion = map(_text, row, self.fields)
        text = prompt + completion
        return text, [(len(prompt), len(text))] if completion else []

    def encoded(self, texts: Sequence[str], spans: Sequence[list[Span]]) -> list[bytes]:
        found = []
        for values in self._labelled(texts, spans):
            before, _, after = self._framed(np.maximum(values, ~values).tobytes())
            found.append((~np.frombuffer(before, ID)).tobytes() + values.tobytes() + after)
        return found


class Conversations(Recipe):
    """Its fields are a prompt if there is one, the conversation, and then `others`."""

    def __init__(
        self,
        encoder: Encoder,
        tokenizer: Any,
        fields: Sequence[str],
        others: Sequence[str],
        *,
        is_json: bool,
    ) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                f"{fields[-1]!r} holds conversations, but this tokenizer has no chat template. "
                "Use the transformers tokenizer of a chat model, or set tokenizer.chat_template."
            )
        sources = [tokenizer.get_chat_template(tools=tools) for tools in (None, _TRIAL_TOOLS)]
        variables, added = dict(tokenizer.special_tokens_map), encoder.added_tokens
        _refuse_dates(sources[0])
        self._template = self._with_tools = Template(sources[0], variables, added)
        if not _TOOL_FIELDS.isdisjoint(others) and sources[1] != sources[0]:
            _refuse_dates(sources[1])
            self._with_tools = Template(sources[1], variables, added, _TRIAL_TOOLS)
        messages, text = self._template.trial_text()
        if tokenizer.apply_chat_template(messages, tokenize=False) != text:
            raise ValueError(
                f"{type(tokenizer).__name__} applies its chat template in a way of its own, so "
                "ladle cannot find the assistant's turns. Call it in ds.map, and save that."
            )
        # transformers would write them as plain text, which it cannot do together with labels.
        self._forbidden = None
        if getattr(tokenizer, "sanitize_control_tokens", False):
            self._forbidden = re.compile("|".join(re.escape(one) for one in added if one.strip()))
        self._count, self._others, self._is_json = len(fields), others, is_json
        settings = sources, sorted(variables.items()), others, len(fields), bool(self._forbidden)
        super().__init__(encoder, [*fields, *others], is_json, *settings)

    def prepared(self, row: Row) -> tuple[str, list[Span]]:
        for name, value in zip(self.fields[: self._count], row, strict=False):
            if value is None:
                raise BadRow(f"has a null in {name!r}")
        others = dict(zip(self._others, row[self._count :], strict=True))
        prompt = row[0] if self._count == 2 else None
        chat = chat_of(prompt, row[self._count - 1], others, is_json=self._is_json)
        if self._forbidden and (token := self._forbidden.search(repr(chat))) and token[0]:
            raise BadRow(
                f"spells out the token {token[0]!r}, which the tokenizer's "
                "sanitize_control_tokens asks to treat as text. Set that to False"
            )
        template = self._with_tools if "tools" in chat.variables else self._template
        text, spans = template.text_and_turns(chat)
        return _text(text, self.fields[self._count - 1]), spans


def _text(value: Any, name: str) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            if not value.isascii():
                value.encode()  # JSON can spell half of a surrogate pair
            return value
    except UnicodeError as error:
        raise BadRow(f"has text in {name!r} that is not Unicode ({error})") from None
    found = "a null" if value is None else reprlib.repr(value)
    raise BadRow(f"has {found} in {name!r}, where a text belongs")


def _refuse_dates(source: str) -> None:
    calls = {one[0]: one[2] for one in _DATE_CALLS.finditer(source)}
    has_alias = _DATE_ALIAS.search(source) is not None
    if not calls and not has_alias:
        return
    fix = "Put a fixed date in the place of each call of strftime_now in tokenizer.chat_template."
    if all(calls.values()) and not has_alias:
        dates = {call: repr(datetime.now().strftime(form)) for call, form in calls.items()}
        replacing = "".join(f".replace({call!r}, {date!r})" for call, date in dates.items())
        fix = (
            "Fix the date, in a copy of the tokenizer if you will save it:\n"
            f"    tokenizer.chat_template = tokenizer.chat_template{replacing}"
        )
    raise ValueError(
        "The tokenizer's chat template writes today's date, so the tokens would change from day "
        f"to day, and a run could not resume. {fix}"
    )
