"""What a turn says, in the layouts of other trainers, is what is trained. The rest is reported."""

import json

import pyarrow
import pytest
from helpers import peak_bytes, rows_of
from hypothesis import given
from hypothesis import strategies as st

from common.chat import chat
from common.chat.conversations import FieldSettings, parse
from common.chat.examples import Examples, ExampleSettings, Pairs
from common.chat.template import Template
from common.chat.turns import ROLES, decode, messages_of
from common.console import UserError
from common.tables.rows import Row

TOOL = {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}
CALL = {"name": "tide", "arguments": {"port": "Rye"}}


def turn(role, content, **keys):
    return {"role": role, "content": content} | keys


def exchanges(**keys):
    return {
        "messages": [turn("user", "q"), turn("assistant", "one", **keys), turn("user", "q"), turn("assistant", "two")]
    }


@pytest.fixture
def read(bpe):
    def examples(*rows, kind=Examples, chat_format=None, **settings):
        return kind(rows_of(lambda: rows), "data", chat_format or chat.for_training(bpe), ExampleSettings(**settings))

    return examples


def trained(examples):
    """The trained text of every sequence."""
    sequences = (sequence for index in range(len(examples)) for sequence in examples[index])
    return [examples.chat.decode(ids[weights > 0].tolist()).replace("<|im_end|>", "$") for ids, weights in sequences]


@pytest.mark.parametrize("key", ["weight", "loss", "train", "training", "loss_weight", "loss_scale"])
@pytest.mark.parametrize("value", [False, 0, "false"])
def test_a_reply_that_is_flagged_is_not_trained(read, key, value):
    assert trained(read(exchanges(**{key: value}))) == ["two$"]
    assert trained(read(exchanges(**{key: True}))) == ["one$two$"]


def test_a_part_of_a_reply_can_be_flagged(read):
    details = [
        {"begin_offset": 0, "end_offset": 6, "train": False},
        {"begin_offset": 7, "end_offset": 12, "train": True},
    ]
    row = {"messages": [turn("user", "q"), turn("assistant", "the cat likes", train_detail=details)]}
    assert trained(read(row)) == [" likes$"]


def test_other_keys_of_a_turn_are_reported(read):
    assert "1 x a turn's key 'mood' is not used" in read(exchanges(mood="calm", empty=None)).report()
    assert "not used" not in read(exchanges(loss=True, empty=None)).report()


@pytest.mark.parametrize("label", [{"label": False}, {"Label": "FALSE"}, {"kto_tag": False}, {"kto_tag": 0}])
def test_a_row_that_is_labelled_false_is_not_imitated(read, label):
    examples = read({"prompt": "q", "completion": "bad"} | label, {"prompt": "q", "completion": "good", "label": True})
    assert trained(examples) == ["good$"] and "labelled false" in examples.report()


OPENAI = [turn("assistant", None, tool_calls=[{"function": CALL}]), turn("tool", "high")]


@pytest.mark.parametrize(
    ("before", "middle", "fields"),
    [
        ([], [turn("tool_call", json.dumps(CALL)), turn("tool_response", "high")], {"tools": json.dumps([TOOL])}),
        ([], [turn("function_call", json.dumps(CALL)), turn("observation", "high")], {"tools": [TOOL]}),
        ([], [turn("assistant", None, function_call=CALL), turn("function", "high")], {"functions": [TOOL]}),
        ([], [turn("assistant", "", tool_calls=json.dumps([CALL])), turn("tool", "high")], {"tools": [TOOL]}),
        ([turn("system", "s", tools=json.dumps([TOOL]))], OPENAI, {}),
    ],
    ids=["ms-swift", "llama-factory", "older openai", "calls as text", "minimind"],
)
def test_layouts_of_tool_use_agree(before, middle, fields):
    def parsed(before, middle, fields):
        turns = [*before, turn("user", "q"), *middle, turn("assistant", "a")]
        return parse(Row("here", {"messages": turns} | fields), FieldSettings())

    assert parsed(before, middle, fields) == parsed([turn("system", "s")] * len(before), OPENAI, {"tools": [TOOL]})


def test_the_calls_of_one_reply_are_joined():
    turns = [turn("user", "q"), turn("assistant", "wait"), *[turn("tool_call", json.dumps(CALL))] * 2]
    _, reply = parse(Row("here", {"messages": turns}), FieldSettings()).messages
    assert reply["content"] == "wait" and [call["function"] for call in reply["tool_calls"]] == [CALL, CALL]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_trained_even_where_the_template_has_no_place_for_it(read, key):
    row = {"messages": [turn("user", "q"), turn("assistant", "a", **{key: "hm"})]}
    assert trained(read(row)) == ["<think>\nhm\n</think>\n\na$"]


def test_transcripts_are_turns_on_a_chat_model_and_text_on_a_base(read, bpe):
    start = "\n\nHuman: q\n\nAssistant: one\n\nHuman: why\n\nAssistant: It is"
    row = {"chosen": start + " so.", "rejected": start + " not."}
    assert trained(read(row, kind=Pairs)) == ["It is so.$", "It is not.$"]
    assert trained(read({"text": row["chosen"]})) == ["one$It is so.$"]
    assert trained(read(row, kind=Pairs, chat_format=chat.format_of(bpe))) == [
        " so.<|endoftext|>",
        " not.<|endoftext|>",
    ]


@given(st.lists(st.text(st.sampled_from("a '\"\\\n{}[],:é")), min_size=1, max_size=3))
def test_turns_in_pythons_and_numpys_notation_are_parsed(texts):
    turns = [turn("user", text) for text in texts]
    assert decode(repr(turns), "it") == turns
    assert decode("[" + "\n ".join(map(repr, turns)) + "]", "it") == turns


def test_turns_in_a_cell_are_never_trained_as_text(read):
    reply = repr([turn("assistant", "it's")])
    assert trained(read({"prompt": repr([turn("user", "q")]), "completion": reply})) == ["it's$"]
    assert trained(read({"prompt": "q", "completion": "[{'x': 1}]"})) == ["[{'x': 1}]$"]
    with pytest.raises(UserError, match="Python's notation"):
        read({"prompt": "q", "completion": reply[:-9]})


@given(
    st.sampled_from(sorted(ROLES.keys() - {"function_call", "tool_call"})),
    st.text(),
    st.sampled_from([("role", "content"), ("from", "value")]),
)
def test_a_bare_turn_reads_as_one_with_an_empty_further_key(speaker, text, keys):
    bare = dict(zip(keys, (speaker, text), strict=True))
    assert repr(messages_of([bare], print)) == repr(messages_of([bare | {"name": None}], print))


def test_a_huge_conversation_costs_what_is_kept_of_it(read, bpe, monkeypatch):
    chat_format, encoded = chat.for_training(bpe), []
    weighted = chat_format._weighted
    monkeypatch.setattr(chat_format, "_weighted", lambda text, ids: encoded.append(len(ids)) or weighted(text, ids))
    row = {"prompt": "q", "response": "the cat sees us. " * 60_000}
    assert peak_bytes(lambda: read(row, chat_format=chat_format, seq_len=64)) < 12 * len(row["response"])
    assert max(encoded) < 5000


def test_turns_past_the_context_are_not_rendered(read, monkeypatch):
    rendered, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *args: rendered.append(len(args[1].messages)) or render(*args))
    examples = read({"messages": exchanges()["messages"] * 2000}, seq_len=64)
    assert sum(rendered) < 300 and "truncated to seq_len=64, at the end of a reply" in examples.report()
    assert trained(examples) == trained(read({"messages": exchanges()["messages"] * 3}, seq_len=64))


def test_results_follow_the_order_of_their_calls():
    calls = [{"id": name, "function": {"name": "weather", "arguments": {"city": name}}} for name in ("paris", "rome")]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in ("rome", "paris")]
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": calls}, *results]
    assert [turn["content"] for turn in parse(Row("row", turns), FieldSettings()).messages[2:]] == ["paris", "rome"]


def test_the_nulls_that_datasets_pads_tools_with_are_dropped():
    def row(name):
        tool = {"name": "f", "parameters": {"type": "object", "properties": {name: {"type": "string"}}}}
        call = {"function": {"name": "f", "arguments": {name: "x"}}}
        turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": turns, "tools": [tool]}

    rows = [row("city"), row("zone")]
    for written, padded in zip(rows, pyarrow.Table.from_pylist(rows).to_pylist(), strict=True):
        assert parse(Row("row", padded), FieldSettings()) == parse(Row("row", written), FieldSettings())
