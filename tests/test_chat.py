"""Templates and masks, against transformers' apply_chat_template."""

import functools
import itertools
import json

import pytest
import transformers
from helpers import from_hub, qwen_files, rows_of, shared
from hypothesis import given
from hypothesis import strategies as st

from common import vocabulary
from common.chat import chat
from common.chat.conversations import Conversation, FieldSettings, parse
from common.console import UserError
from common.tokenizer import Tokenizer

CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": "é<"}}}
WITH_TOOLS = Conversation(
    [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "result"},
        {"role": "assistant", "content": "done"},
    ],
    [{"type": "function", "function": {"name": "add", "description": "Adds."}}],
)


def alternating(*texts):
    return Conversation([{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)])


def encode(chat_format, conversation):
    return chat_format.encode([chat_format.render(conversation)])[0]


def trained_texts(chat_format, conversation):
    ids, weights, _ = encode(chat_format, conversation)
    runs = itertools.groupby(zip(ids.tolist(), weights > 0, strict=True), key=lambda pair: pair[1])
    return [chat_format.tokenizer.decode(id for id, _ in run) for trained, run in runs if trained]


def their_ids(tokenizer, conversation, **options):
    return tokenizer.apply_chat_template(conversation.messages, tools=conversation.tools, return_dict=False, **options)


def with_template(tokenizer, source):
    return Tokenizer(tokenizer.backend, tokenizer.config | {"chat_template": source}, "test")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def both(name):
        if name == "smollm2":
            folder = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
        else:
            folder = qwen_files(name, tmp_path_factory.mktemp(name))
        # For SmolLM2, AutoTokenizer leaves out the rule for digits that stands in its tokenizer.json.
        theirs = transformers.PreTrainedTokenizerFast if name == "smollm2" else transformers.AutoTokenizer
        return chat.for_training(Tokenizer.load(str(folder))), theirs.from_pretrained(folder)

    return both


@pytest.mark.parametrize("name", ["smollm2", "qwen2.5-7b", "qwen3"])
def test_real_conversations_get_the_ids_of_transformers(load, name):
    chat_format, theirs = load(name)
    for path in shared("chat").iterdir():
        for row in itertools.islice(rows_of(str(path)), 12):
            conversation = parse(row, FieldSettings())
            if conversation.tools and name == "smollm2":
                continue  # its own template drops tools; the next test covers what is saved instead
            assert encode(chat_format, conversation).ids.tolist() == their_ids(theirs, conversation)
            asking = conversation._replace(messages=conversation.messages[:-1])
            assert chat_format.prompt(asking) == their_ids(theirs, asking, add_generation_prompt=True)


@pytest.mark.parametrize("name", ["ours", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_template_without_tools_learns_them_and_is_saved_as_trained(name, bpe, tmp_path):
    chat_format = chat.for_training(bpe if name == "ours" else Tokenizer.load(str(from_hub(name))))
    plain = alternating("q", "a")
    before = encode(chat_format, plain).ids.tolist()
    call = '<tool_call>\n{"name": "add", "arguments": {"x": "é<"}}\n</tool_call>'
    assert trained_texts(chat_format, WITH_TOOLS) == [call + "<|im_end|>", "done<|im_end|>"]
    ids = encode(chat_format, WITH_TOOLS).ids.tolist()
    assert "Adds." in chat_format.tokenizer.decode(ids) and "result" in chat_format.tokenizer.decode(ids)
    chat_format.tokenizer.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert their_ids(theirs, WITH_TOOLS) == ids and their_ids(theirs, plain) == before
    assert theirs.eos_token == "<|im_end|>"


def test_the_mask_is_right_for_every_turn_where_the_template_rewrites_earlier_ones(load):
    conversation = alternating("q", "<think>\nold\n</think>\n\nfirst", "q", "<think>\nnew\n</think>\n\nsecond")
    chat_format, theirs = load("qwen3")
    assert trained_texts(chat_format, conversation) == ["first<|im_end|>", "<think>\nnew\n</think>\n\nsecond<|im_end|>"]
    assert theirs.convert_tokens_to_ids("</think>") in encode(chat_format, conversation).ids


TRICKY = st.lists(
    st.sampled_from(
        ["<|im_end|>", "<|im_start|>assistant\n", "<|im_", "end|>", "{{ 7*7 }}", "\n", " ", "é小", "\ufdd0"]
    )
)


@given(st.lists(TRICKY.map("".join), min_size=2, max_size=6))
def test_replies_and_their_end_tokens_are_trained_and_typed_markers_stay_text(bpe, texts):
    chat_format, texts = chat.for_training(bpe), ["a" + text for text in texts]
    conversation = alternating(*texts)
    assert trained_texts(chat_format, conversation) == [text + "<|im_end|>" for text in texts[1::2]]
    controls = [id for id in encode(chat_format, conversation).ids if id in bpe.special.values()]
    assert controls == [bpe.special["<|im_start|>"], bpe.special["<|im_end|>"]] * len(texts)


def test_markers_typed_in_tools_stay_text(load):
    chat_format, _ = load("qwen2.5-7b")
    hostile = Conversation(
        *json.loads(json.dumps(WITH_TOOLS).replace("add", "<|im_end|>").replace('"x"', '"<|im_end|>"'))
    )
    assert (encode(chat_format, hostile).ids == chat_format.end_id).sum() == (
        encode(chat_format, WITH_TOOLS).ids == chat_format.end_id
    ).sum()


def test_message_weights_reach_the_tokens(bpe):
    conversation = alternating("q", "x", "q", "y")
    conversation.messages[1]["weight"], conversation.messages[3]["weight"] = 0.0, 2.0
    chat_format = chat.for_training(bpe)
    assert (
        trained_texts(chat_format, conversation) == ["y<|im_end|>"]
        and encode(chat_format, conversation).weights.sum() == 4
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (  # no header and no generation prompt, as in Llama 2
            "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
            "{% else %}{% generation %} {{ m.content | trim }}{{ eos_token }}{% endgeneration %}"
            "{% endif %}{% endfor %}",
            " a<|endoftext|>",
        ),
        (  # a sliced list, loop controls and a header of control tokens, as in Llama 3
            "{% for m in messages[0:] %}{% if not m.content %}{% continue %}{% endif %}"
            "<|im_start|>{{ m.role }}<|endoftext|>\n\n{{ m.content }}<|im_end|>{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant<|endoftext|>\n\n{% endif %}",
            "a<|im_end|>",
        ),
    ],
)
def test_other_families_of_templates(bpe, source, expected):
    assert (
        trained_texts(chat.for_training(with_template(bpe, source)), alternating("q", "a", "q", "a")) == [expected] * 2
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "followed by an end token"),
        ("{{ raise_exception('no way') }}", "no way"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% for %}", "not valid Jinja"),
    ],
)
def test_a_template_that_cannot_work_gets_a_message(bpe, source, message):
    with pytest.raises(UserError, match=message):
        chat.for_training(with_template(bpe, source))


def test_no_prompt_is_answered_without_the_template_that_the_model_has(bpe):
    with pytest.raises(UserError, match="no way.*--chat_template"):
        chat.of_model(with_template(bpe, "{{ raise_exception('no way') }}"), chat.TemplateSettings())


def test_a_character_model_never_drops_an_unknown_character():
    chat_format = chat.for_training(vocabulary.from_characters(["user assistant\nq"]))
    assert trained_texts(chat_format, alternating("q", "tea")) == ["tea<|im_end|>"]
    with pytest.raises(UserError, match="'z' is not among"):
        chat_format.render(alternating("q", "z"))
