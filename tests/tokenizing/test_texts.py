import concurrent.futures
import pickle

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from making import unpadded
from tokenizers import Regex, normalizers, pre_tokenizers, processors
from toy_tokenizers import bare, labelled, objects, texts, wrapped

import ladle
from ladle._tokenizing.encoders import encoder_of
from ladle._tokenizing.words import ID

TEXTS = [*texts(20), "", " ", "  two  spaces\n\n and\ta tab ", "e\u0301 \U0001f600 \0 \1"]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def ids_of(rows, tokenizer, **options):
    return unpadded(ladle.open({"text": objects(rows)}).tokenize(tokenizer, **options), "input_ids")


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("openai-community/gpt2", [50256]),
        ("google-t5/t5-small", []),
        ("google-bert/bert-base-uncased", []),
    ],
)
def test_ids_are_those_of_a_real_tokenizer_with_one_end_token(name, added):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert ids_of(TEXTS, tokenizer) == [ids + added for ids in tokenizer(TEXTS)["input_ids"]]


def test_truncation_and_padding_left_in_a_tokenizer_are_ignored_and_kept(cache_dir):
    tokenizer = wrapped(pad_token="</s>")
    expected = [[*ids, 1] for ids in tokenizer(TEXTS)["input_ids"]]
    assert ids_of(TEXTS, tokenizer) == expected
    tokenizer(TEXTS, truncation=True, padding="max_length", max_length=3)
    before = tokenizer.backend_tokenizer.to_str()
    assert ids_of(TEXTS, tokenizer) == ids_of(TEXTS, tokenizer.backend_tokenizer) == expected
    assert ids_of(TEXTS[:5], tokenizer) == expected[:5]
    assert tokenizer.backend_tokenizer.to_str() == before
    assert len(list(cache_dir.rglob("*.rows"))) == 2


@pytest.mark.parametrize("around", ["<s> $A", "<s> $A </s>"])
def test_start_and_end_tokens_come_once(around):
    rust = bare()
    (word,) = rust.encode("a").ids
    rust.post_processor = processors.TemplateProcessing(
        single=around, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    found = ids_of(["a", "<s>a", "a</s>", "<s>a</s>", ""], rust)
    assert found == [[0, word, 1]] * 4 + [[0, 1]]


def test_a_tokenizer_with_python_code_is_called():
    tokenizer = transformers.ByT5Tokenizer()
    assert ids_of(TEXTS, tokenizer) == tokenizer(TEXTS)["input_ids"]
    pairs = ladle.open({"prompt": np.array(["Q: é"]), "completion": np.array(["é!"])})
    assert labelled(tokenizer, pairs.tokenize(tokenizer)[0]) == ["é!</s>"]

    class Shouting(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, **options):
            return super().__call__(text.upper(), **options)

    shouting = Shouting(tokenizer_object=bare(), eos_token="</s>")
    assert ids_of(["owl"], shouting) == ids_of(["OWL"], bare())


class _PicklingExecutor(concurrent.futures.ThreadPoolExecutor):
    def submit(self, function, *arguments):
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        return super().submit(function, *arguments)


@pytest.mark.parametrize("kind", ["T5Tokenizer", "MBartTokenizer"])
def test_a_copy_of_a_unigram_tokenizer_breaks_ties_as_the_original_does(kind):
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *letters, *(2 * one for one in letters)]
    scores = np.random.default_rng(2).uniform(-14, -2, len(pieces)).astype(np.float32).tolist()
    tokenizer = getattr(transformers, kind)(vocab=list(zip(pieces, scores, strict=True)))
    rows = [count * one for one in letters for count in (3, 5, 7, 9, 21)]
    with _PicklingExecutor(1) as executor:
        assert ids_of(rows, tokenizer, executor=executor) == tokenizer(rows)["input_ids"]


def _split_as(pattern):
    rust = bare()
    rust.normalizer = normalizers.NFC()
    rust.add_tokens(["   ", "<t>"])
    rust.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return rust


def _never_split(*merges, unk_token="?"):
    """As Llama 2's, which takes a whole text for one word."""
    merges = [*merges, ("\u2581", "\u2581"), ("t", "h"), ("\u2581", "th"), ("\u2581", "e")]
    tokens = [*"?\u2581\nthes", *map("".join, merges)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    rust = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    if unk_token:
        rust.model.unk_token, rust.model.fuse_unk = unk_token, True
    rust.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    rust.add_special_tokens(["<s>", "</s>"])
    return rust


@pytest.mark.parametrize(
    "make", [bare, lambda: _split_as(LLAMA_3), lambda: bare("metaspace"), _never_split]
)
def test_words_that_are_looked_up_give_the_ids_and_offsets_of_the_whole_text(make):
    rust = make()
    encoder = encoder_of(rust)
    assert encoder._word_mark
    pieces = [
        *" \n\r\t\x1c\x85\xa0\u180e\u2003\u2581\u3000\0\1.'s1e\u0301你",
        " ",
        "  ",
        "<s>",
        "<t>",
        "the",
    ]

    @given(st.lists(st.lists(st.sampled_from(pieces)).map("".join), min_size=5), st.data())
    def check(some, data):
        firsts = [data.draw(st.integers(0, len(text))) for text in some]
        spans = [
            [(at, len(text))] * (at < len(text)) for at, text in zip(firsts, some, strict=True)
        ]
        found = encoder.encode_spans(some, spans)
        for text, own, (ids, tokens) in zip(some, spans, found, strict=True):
            expected = rust.encode(text)
            assert np.frombuffer(ids, ID).tolist() == expected.ids
            for (first, _), span in zip(own, tokens, strict=True):
                inside = [n for n, (_, end) in enumerate(expected.offsets) if end > first]
                assert list(range(*span)) == inside

    check()


def test_words_are_not_looked_up_where_a_token_may_span_them():
    across = bare()
    across.add_tokens(["owl says"])
    stripping = bare()
    stripping.add_tokens([tokenizers.AddedToken("hoot", rstrip=True)])
    merging, dropping = _never_split(("e", "\u2581")), _never_split(unk_token=None)
    for rust in (across, stripping, _split_as(r"\S+ ?|\s+(?!\S)|\s+"), merging, dropping):
        rows, end = ["the owl says hoot and a cat", *TEXTS], rust.token_to_id("</s>")
        assert ids_of(rows, rust) == [[*rust.encode(text).ids, end] for text in rows]


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_only_a_completion_gets_labels(kind):
    tokenizer = wrapped(kind=kind)
    rows = ladle.open({"q": np.array(["the owl says", "a "]), "a": np.array([" hoot", "cat"])})
    first, second = rows.tokenize(tokenizer, field=("q", "a"))
    assert first["input_ids"].tolist() == [*tokenizer.encode("the owl says hoot"), 1]
    assert [one.strip() for one in labelled(tokenizer, first)] == ["hoot</s>"]
    assert [one.strip() for one in labelled(tokenizer, second)] == ["cat</s>"]  # " cat" is a token


@pytest.mark.parametrize("size", [0, 40_000, 70_000])
def test_any_vocabulary_is_served_as_int64(size):
    vocabulary = {"</s>": 0, "a": 1, "b": 2 + size}
    rust = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a"))
    rust.pre_tokenizer = pre_tokenizers.Whitespace()
    rust.add_special_tokens(["</s>"])
    rows = ladle.open({"text": np.array(["b a ", "b "]), "more": np.array(["b", "a"])})
    b = 2 + size
    assert rows.tokenize(rust, "text")[:]["input_ids"].tolist() == [[b, 1, 0], [b, 0, 0]]
    batch = pickle.loads(pickle.dumps(rows.tokenize(rust, ["text", "more"])))[:]
    assert batch["input_ids"].tolist() == [[b, 1, b, 0], [b, 1, 0, 0]]
    assert batch["labels"].tolist() == [[-100, -100, b, 0], [-100, 1, 0, -100]]
    assert batch["input_ids"].dtype == batch["labels"].dtype == np.int64


def test_weights_count_end_tokens_that_equal_the_padding(tmp_path):
    tokens = ladle.open({"text": objects(texts(8))}).tokenize(bare())
    tokens.save(tmp_path / "rows")
    tokens.pack(64).save(tmp_path / "packs")
    saved = [ladle.open(tmp_path / name) for name in ("rows", "packs")]
    joined = ladle.concat([tokens.select([0]), saved[0].select(slice(1, 8))])
    for ds in (tokens, tokens.pack(64), joined, *saved):
        batch = ladle.Loader(ds, len(ds), weight_by="input_ids")[0]
        assert batch["_weight"][0] == pytest.approx(1 / tokens["input_ids_length"].sum())


def test_what_cannot_be_tokenized_is_refused_with_the_reason():
    both = ladle.open({"title": np.array(["a"]), "body": np.array(["b"]), "n": np.arange(1)})
    two_ends, random = bare(), bare()
    two_ends.add_special_tokens(["<|endoftext|>"])
    random.model.dropout = 0.1
    sampling = tokenizers.Tokenizer(tokenizers.models.Unigram([("b", -1.0)], 0))
    sampling.model.alpha = 0.5
    slow_sampling = transformers.ByT5Tokenizer()
    slow_sampling.sp_model_kwargs = {"enable_sampling": True}
    renumbered = bare()
    renumbered.add_tokens(["<t>"])
    renumbered.model = tokenizers.models.WordLevel({"b": 0}, "b")
    for error, said, arguments in [
        (ValueError, "Any of 'title', 'body' .* field='title'", [bare()]),
        (ValueError, "'n' is int64", [bare(), "n"]),
        (ValueError, "no field 'txt'", [bare(), "txt"]),
        (TypeError, "not str. Load it with", ["gpt2", "body"]),
        (ValueError, "could be this tokenizer's end token", [two_ends, "body"]),
        (ValueError, "dropout", [random, "body"]),
        (ValueError, "Unigram sampling", [sampling, "body"]),
        (ValueError, "SentencePiece sampling", [slow_sampling, "body"]),
        (ValueError, "gets another id in any copy", [renumbered, "body"]),
        (TypeError, "mistral_format=False", [transformers.PreTrainedTokenizerBase(), "body"]),
        (ValueError, "executor", [bare(), "body", "cluster"]),
    ]:
        with pytest.raises(error, match=said):
            both.tokenize(*arguments)
    for value, said in [(None, "a null"), ("\ud800", "not Unicode")]:
        with pytest.raises(ladle.DataError, match=f"row 1, has .*{said}"):
            ladle.open({"n": np.arange(2)}).map(
                lambda row, value=value: {"text": value if row["n"] else "a"}
            ).tokenize(bare())
