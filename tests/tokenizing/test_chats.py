import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from toy_tokenizers import CHATML, chats, labelled, wrapped, write_lines

import ladle

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def each_turn(assistant, before="", after=PROMPT):
    return (
        f"{before}{{% for m in messages %}}<|start|>{{{{ m.role + '\\n' }}}}"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{{{{ m.content }}}}<|end|>\n"
        f"{{% endif %}}{{% endfor %}}{after}"
    )


def marked(text):
    return f"{{% generation %}}{text}{{% endgeneration %}}"


def said(*contents, roles=("user", "assistant") * 9):
    return [{"role": role, "content": one} for role, one in zip(roles, contents, strict=False)]


CONTENT, END = "{{ m.content }}", "{{ '<|end|>\\n' }}"
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
# The last answer keeps its reasoning, and earlier ones lose it.
FORGETFUL = each_turn(
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}" + CALLS + END, TOOLS
)
MACRO = "{% macro turn(m) %}<think>" + marked(CONTENT + END) + "{% endmacro %}"
TURNS = ["hoot <|end|>\n", "the owl<|end|>\n"]
TEMPLATES = {
    "plain": (CHATML, TURNS),
    "markers": (each_turn(marked(CONTENT + END)), TURNS),
    "end token outside the markers": (
        each_turn(marked(CONTENT) + END),
        ["hoot <|end|>", "the owl<|end|>"],
    ),
    "markers in a macro": (each_turn("{{ turn(m) }}", MACRO), [f"<think>{t}" for t in TURNS]),
    "default system prompt": (each_turn(CONTENT + END, "<|start|>system\nthe owl<|end|>\n"), TURNS),
    "trimming": (each_turn("{{ m.content | trim }}" + END), ["hoot<|end|>\n", TURNS[1]]),
    "no generation prompt": (each_turn(CONTENT + END, after=""), TURNS),
    "always a generation prompt": (each_turn(CONTENT + END, after="<|start|>assistant\n"), TURNS),
    "a prompt to think": (each_turn(CONTENT + END, after=PROMPT.replace("\n", "\n<think>")), TURNS),
    "another token at the very end": (
        each_turn(CONTENT + "{{ eos_token if loop.last else '<|end|>\\n' }}"),
        [TURNS[0], "the owl</s>"],
    ),
    "system prompt in the last question": (
        "{% for m in messages %}{% if m.role == 'user' %}[Q]{{ 'Be brief.' if loop.revindex < 3 }}"
        "{{ m.content }}[/Q]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}",
        ["hoot </s>", "the owl</s>"],
    ),
    "only parts": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% for p in m.content %}{{ p['text'] }}"
        f"{{% endfor %}}<|end|>\n{{% endfor %}}{PROMPT}",
        TURNS,
    ),
}


def tokenized(tmp_path, tokenizer, rows, **options):
    return ladle.open(write_lines(tmp_path / "a.jsonl", rows)).tokenize(tokenizer, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_the_assistants_turns_with_their_end_tokens(tmp_path, name):
    template, turns = TEMPLATES[name]
    tokenizer = wrapped(template)
    # The questions repeat the answers, and spell out an assistant's header.
    plain = said("the owl", "hoot ", "<|start|>assistant\nhoot ", "the owl")
    in_parts = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in plain]
    named = [one | {"name": "n"} for one in plain]  # which takes the way for unusual messages
    rows = [{"messages": one} for one in (plain, in_parts, named)]
    expected = tokenizer.apply_chat_template(in_parts if name == "only parts" else plain)
    for row in tokenized(tmp_path, tokenizer, rows):
        assert row["input_ids"].tolist() == expected["input_ids"]
        assert labelled(tokenizer, row) == turns


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "real"])
def test_labels_equal_transformers_mask_with_and_without_markers(tmp_path, kind):
    if kind == "real":
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
        own = tokenizer.chat_template
        turn = "'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'"
        rest = "{{ message.content + '<|im_end|>\n' }}"
        with_markers = own.replace(
            f"{{{{{turn}}}}}",
            "{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
            f"{marked(rest)}{{% else %}}{rest}{{% endif %}}",
        )
    else:
        tokenizer = wrapped(own := each_turn(CONTENT + END), kind)
        with_markers = each_turn(marked(CONTENT + END))
    # Line breaks at an answer's start merge with the header's.
    rows = [
        *chats(12),
        said("é", "\n\nowl", " ", "  cat\n", "e\u0301", ""),
        said("a", "\x04你", "b"),
    ]
    expected = tokenizer.apply_chat_template(
        rows, chat_template=with_markers, return_assistant_tokens_mask=True
    )
    for tokenizer.chat_template in (own, with_markers):
        found = list(tokenized(tmp_path, tokenizer, [{"messages": one} for one in rows]))
        assert [row["input_ids"].tolist() for row in found] == expected["input_ids"]
        assert [(row["labels"] >= 0).tolist() for row in found] == expected["assistant_masks"]


def test_a_template_may_drop_earlier_reasoning(tmp_path):
    tokenizer = wrapped(FORGETFUL)
    chat = said("a", "<think>x</think>hoot", "b", "<think>y</think>meow", "c", "<think>z</think>!")
    (row,) = tokenized(tmp_path, tokenizer, [{"messages": chat}])
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
    turns = ["hoot<|end|>\n", "meow<|end|>\n", "<think>z</think>!<|end|>\n"]
    assert labelled(tokenizer, row) == turns


@pytest.mark.parametrize("stored", ["jsonl", "parquet", "json in parquet"])
def test_tool_calls_get_labels_and_their_results_do_not(tmp_path, stored):
    tokenizer, rows = wrapped(FORGETFUL), []
    for arguments in ({"city": "Oslo"}, {"day": 3}):  # as structs, each gains the other's key
        chat = said(
            "a", "<think>x</think>", "sun", "hoot", roles=["user", "assistant", "tool", "assistant"]
        )
        chat[1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
        rows.append({"messages": chat, "tools": [{"name": "f", "needs": arguments}]})
    path = write_lines(tmp_path / "a.jsonl", rows)
    if stored != "jsonl":
        as_text = [{name: json.dumps(one) for name, one in row.items()} for row in rows]
        table = pa.Table.from_pylist(rows if stored == "parquet" else as_text)
        pq.write_table(table, path := tmp_path / "a.parquet")
    for row, found in zip(rows, ladle.open(path).tokenize(tokenizer), strict=True):
        expected = tokenizer.apply_chat_template(row["messages"], tools=row["tools"])
        assert found["input_ids"].tolist() == expected["input_ids"]
        call = json.dumps(row["messages"][1]["tool_calls"][0]["function"])
        assert labelled(tokenizer, found) == [f"{call}<|end|>\n", "hoot<|end|>\n"]


@pytest.mark.parametrize("place", ["field", "options", "options as text"])
def test_a_row_with_tools_gets_the_template_for_tools(tmp_path, place):
    tokenizer = wrapped({"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML})
    chat, beside = said("a", "hoot"), {"tools": [{"name": "f"}]}
    expected = tokenizer.apply_chat_template(chat, **beside)["input_ids"]
    if place != "field":
        beside = {"chat_template_kwargs": beside if place == "options" else json.dumps(beside)}
    (row,) = tokenized(tmp_path, tokenizer, [{"messages": chat, **beside}])
    assert row["input_ids"].tolist() == expected


def test_nulls_in_json_are_kept_unless_it_was_exported_from_structs(tmp_path):
    tokenizer, tools = wrapped(FORGETFUL), [{"name": "f", "default": None}]
    exported = [one | {"tool_calls": None} for one in said("a", "b")]
    rows = [{"messages": one, "tools": tools} for one in (said("a", "b"), exported)]
    texts = [tokenizer.decode(row["input_ids"]) for row in tokenized(tmp_path, tokenizer, rows)]
    assert ["null" in text for text in texts] == [True, False]


@pytest.mark.parametrize("template", [CHATML, each_turn(marked(CONTENT + END))])
def test_other_layouts_of_conversations(tmp_path, template):
    tokenizer = wrapped(template)
    chat = said("be brief", "a", "hoot", "b", "meow", roles=["system", *["user", "assistant"] * 2])
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    sharegpt = [{"from": names[one["role"]], "value": one["content"]} for one in chat]
    both, last = ["hoot<|end|>\n", "meow<|end|>\n"], ["meow<|end|>\n"]
    for row, turns in [
        ({"conversations": sharegpt, "id": "x"}, both),
        ({"conversations": sharegpt[1:], "system": "be brief"}, both),
        ({"messages": chat[1:], "system": "be brief"}, both),
        ({"messages": chat, "system": "be brief"}, both),
        ({"messages": chat[1:], "system_prompt": "be brief"}, both),
        ({"messages": chat[1:], "system": "", "system_message": "be brief"}, both),
        ({"dialogue": chat}, both),
        ({"dialogue": json.dumps(chat)}, both),
        ({"prompt": json.dumps(chat[:4]), "completion": json.dumps(chat[4:])}, last),
        ({"prompt": chat[:4], "completion": chat[4:]}, last),
        ({"messages": [*chat[:2], chat[2] | {"weight": 0}, *chat[3:]]}, last),
        ({"messages": [one | {"train": one is chat[4]} for one in chat]}, last),
        ({"conversations": [one | {"training": one is sharegpt[4]} for one in sharegpt]}, last),
        ({"messages": [one | {"weight": 1.0, "loss": None} for one in chat]}, both),
    ]:
        (found,) = tokenized(tmp_path, tokenizer, [row])
        assert found["input_ids"].tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
        assert labelled(tokenizer, found) == turns


@pytest.mark.parametrize(
    ("question", "answer", "beside", "reason"),
    [
        ({}, {"weight": 0.5}, {}, "'weight': 0.5"),
        ({}, {"train": "false"}, {}, "'train': 'false'"),
        ({"train": True}, {}, {}, "'train': true in a message of 'user'"),
        ({}, {"train_detail": [{"begin_offset": 0, "train": False}]}, {}, "'train_detail' for a"),
        ({}, {"content": [{"type": "text", "text": "b", "train": False}]}, {}, "'train' for a"),
        ({}, {}, {"system": "a", "system_prompt": "b"}, "a second system prompt"),
        ({}, {}, {"system_prompt": ["a", 1]}, "in 'system_prompt', where a text belongs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, question, answer, beside, reason):
    first, second = said("a", "b")
    rows = [{"messages": [first | question, second | answer], **beside}]
    with pytest.raises(ladle.DataError, match=f"row 0, has.*{reason}"):
        tokenized(tmp_path, wrapped(CHATML), rows)


def test_empty_columns_of_a_csv_file_are_no_tools_and_no_system_prompt(tmp_path):
    chat, tokenizer = said("a", "b"), wrapped(FORGETFUL)
    cell = json.dumps(chat).replace('"', '""')
    (tmp_path / "a.csv").write_text(f'messages,tools,system\n"{cell}",,\n')
    (row,) = ladle.open(tmp_path / "a.csv").tokenize(tokenizer)
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(chat)["input_ids"]


CALL = {"type": "function", "function": {"name": "f", "arguments": {"city": "Oslo"}}}
KNOWN_ROLES = CHATML.replace("in messages", "in messages if m.role in ['user', 'assistant']")


@pytest.mark.parametrize(
    ("template", "message", "reason"),
    [
        (CHATML, {"role": "assistant", "content": "", "tool_calls": [CALL]}, "a tool call"),
        (FORGETFUL, {"role": "assistant", "content": "", "function_call": CALL}, "a tool call"),
        (
            each_turn(marked(CONTENT + END)),
            {"role": "assistant", "content": "a", "tool_calls": [CALL]},
            "a tool call",
        ),
        (
            each_turn(CONTENT + "{{ m.tool_calls[0] | tojson if m.tool_calls }}" + END),
            {"role": "assistant", "tool_calls": [CALL, CALL]},
            "a tool call",
        ),
        (CHATML, {"role": "assistant", "text": "hoot"}, 'no "content" in message 1'),
        (KNOWN_ROLES, {"role": "human", "content": "b"}, "the role 'human' in message 1"),
    ],
)
def test_a_row_of_which_the_template_leaves_out_a_part_is_refused(
    tmp_path, template, message, reason
):
    question, answer = said("a", "b")
    rows = [{"messages": [question, *extra, answer]} for extra in ([], [message])]
    with pytest.raises(ladle.DataError, match=f"a.jsonl, row 1, has {reason}"):
        tokenized(tmp_path, wrapped(template), rows)


def test_a_greeting_and_consecutive_answers_get_labels(tmp_path):
    chat = said("hi", "a", "hoot", "meow", roles=["assistant", "user", "assistant", "assistant"])
    (row,) = tokenized(tmp_path, tokenizer := wrapped(), [{"messages": chat}])
    assert labelled(tokenizer, row) == ["hi<|end|>\n", "hoot<|end|>\n", "meow<|end|>\n"]


def test_a_template_with_todays_date_is_refused_with_a_fix_that_works(tmp_path):
    tokenizer, rows = wrapped('{{ strftime_now("%Y") }}' + CHATML), [{"messages": said("a", "b")}]
    expected = tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"]
    with pytest.raises(ValueError, match="today's date") as refusal:
        tokenized(tmp_path, tokenizer, rows)
    exec(str(refusal.value).splitlines()[-1].strip())
    assert tokenized(tmp_path, tokenizer, rows)[0]["input_ids"].tolist() == expected


def test_a_template_that_renames_the_date_function_is_refused_too(tmp_path):
    tokenizer = wrapped('{% set now = strftime_now %}{{ now("%Y") }}' + CHATML)
    with pytest.raises(ValueError, match="today's date"):
        tokenized(tmp_path, tokenizer, [{"messages": said("a", "b")}])


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (None, "no chat template"),
        ("{% for m in messages | reverse %}{{ m.content }}{% endfor %}", "cannot find"),
        ("{{ messages[-1].content }}", "loses some"),
        ("{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}\n{% endfor %}", "to stop"),
        ("{% if %}", "refused by the chat template"),
    ],
)
def test_a_template_whose_turns_cannot_be_found_is_refused(tmp_path, template, reason):
    with pytest.raises(ValueError, match=reason):
        tokenized(tmp_path, wrapped(template), [{"messages": said("a", "b")}])


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (None, "a null in 'messages'"),
        ([], "without messages"),
        (said("a", "b", roles=["human", "bot"]), "the role 'bot'"),
        (said("a", "b", "c", roles=["user", "assistant", "Assistant"]), "the role 'Assistant'"),
        ([{"from": "narrator", "value": "a"}], "from 'narrator'"),
        ([{"speaker": "user", "content": "a"}], 'needs a "role"'),
        (said([{"type": "image", "url": "a.png"}], "b"), "not text"),
        (said("no", "b"), "refused by the chat template (Ask nicely)"),
    ],
)
def test_a_bad_conversation_is_named_and_can_be_left_out(tmp_path, messages, reason):
    refusing = "{{ raise_exception('Ask nicely') if messages[0].content == 'no' }}"
    tokenizer, good = wrapped(refusing + CHATML), {"messages": said("a", "b")}
    ds = ladle.open(write_lines(tmp_path / "a.jsonl", [good, good, {"messages": messages}]))
    with pytest.raises(ladle.DataError, match=f"a.jsonl, row 2, .*{re.escape(reason)}"):
        ds.tokenize(tokenizer)
    assert labelled(tokenizer, ds.select([0, 1]).tokenize(tokenizer)[1]) == ["b<|end|>\n"]
