"""Whatever a chat template does, each reply is trained whole, after the prompt that it gets at inference."""

import itertools
import json

import pytest
import tokenizers
import transformers
from helpers import TINY_SFT, call, rows_of

from common.chat import chat
from common.chat.conversations import Conversation
from common.chat.examples import Examples, ExampleSettings
from common.chat.template import CHATML, TemplateSettings
from common.console import UserError
from common.tokenizer import Tokenizer

# As DeepSeek-R1's: it cuts the reasoning from every reply, and opens a block when it asks.
CUTS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip() }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)
SWITCHED = CHATML + "{%- if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
ALTERNATES = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('alternate') }}"
    "{% elif m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "tide"}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Rye"}}}


def alternating(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def with_template(tokenizer, entry, **settings):
    base = Tokenizer(tokenizer.backend, tokenizer.config | {"chat_template": entry}, "base")
    return chat.for_training(base, TemplateSettings(**settings))


def sequences(chat_format, messages, **fields):
    """Of each example, the text before its first trained token, and the trained text."""
    examples = Examples(rows_of(lambda: [{"messages": messages} | fields]), "data", chat_format, ExampleSettings())
    found = [examples[index][0] for index in range(len(examples))]
    return [
        (chat_format.decode(ids[: w.nonzero()[0][0]].tolist()), chat_format.decode(ids[w > 0].tolist()))
        for ids, w in found
    ]


def asking(chat_format, messages):
    return chat_format.decode(chat_format.prompt(Conversation(messages)))


def test_reasoning_that_the_template_cuts_is_trained_after_the_prompt_of_inference(bpe):
    chat_format = with_template(bpe, CUTS_REASONING)
    messages = alternating("q", "<think>\nhm\n</think>\n\none", "why", "<think>\nah\n</think>\n\ntwo")
    assert sequences(chat_format, messages) == [
        (asking(chat_format, messages[:1]), "hm\n</think>\n\none<|im_end|>"),
        (asking(chat_format, messages[:3]), "ah\n</think>\n\ntwo<|im_end|>"),
    ]


def test_a_template_that_cuts_a_reply_stops_the_run_and_another_can_be_given(bpe, tmp_path):
    cutting, messages = CHATML.replace("message['content']", "message['content'][:3]"), alternating("q", "the cat")
    assert cutting != CHATML
    with pytest.raises(UserError, match="--chat_template"):
        sequences(with_template(bpe, cutting), messages)
    (tmp_path / "mine.jinja").write_text("\ufeff" + CHATML, encoding="utf-8")
    for choice in ("chatml", CHATML, str(tmp_path / "mine.jinja")):
        assert sequences(with_template(bpe, cutting, chat_template=choice), messages)[0][1] == "the cat<|im_end|>"


def test_arguments_reach_training_and_are_saved_in_the_template(bpe, tmp_path):
    chat_format, messages = (
        with_template(bpe, SWITCHED, template_args='{"enable_thinking": false}'),
        alternating("q", "a"),
    )
    ((prompt, reply),) = sequences(chat_format, messages)
    assert prompt.endswith("<think></think>") and reply == "a<|im_end|>"
    chat_format.tokenizer.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False) == prompt
    with pytest.raises(UserError, match="never reads 'enable_thinkin'"):
        with_template(bpe, SWITCHED, template_args={"enable_thinkin": False})


@pytest.mark.parametrize("script", ["sft", "dpo"])
def test_a_script_saves_the_template_that_it_was_given(chat_run, pair_file, chat_file, tmp_path, script):
    (tmp_path / "mine.jinja").write_text(SWITCHED)
    given = {"chat_template": tmp_path / "mine.jinja", "template_args": '{"enable_thinking": false}'}
    data = chat_file if script == "sft" else pair_file
    call(script, **TINY_SFT | given | {"max_steps": 1}, init_from=chat_run, data=data, out_dir=tmp_path / "run")
    assert asking(chat.of_model(Tokenizer.load(str(tmp_path / "run"))), alternating("q")).endswith("</think>")


@pytest.mark.parametrize("as_files", [False, True])
def test_named_templates_are_chosen_as_transformers_chooses_them_and_all_are_saved(bpe, tmp_path, as_files):
    named = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML, "rag": "documents" + CHATML}
    bpe.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.chat_template = named
    theirs.save_pretrained(tmp_path, save_jinja_files=as_files)
    chat_format, messages = chat.for_training(Tokenizer.load(str(tmp_path))), alternating("q")
    for tools in (None, [TOOL]):
        expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=False)
        assert chat_format.prompt(Conversation(messages, tools)) == expected
    (tmp_path / "saved").mkdir()
    chat_format.tokenizer.save(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == named


def test_two_tool_results_fit_a_template_that_wants_speakers_to_alternate(bpe):
    results = [{"role": "tool", "content": text} for text in ("high", "low")]
    question, answer = alternating("q", "done")
    messages = [question, {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}, *results, answer]
    chat_format = with_template(bpe, ALTERNATES)
    ((_, trained),) = sequences(chat_format, messages, tools=[TOOL])
    assert trained.count(json.dumps(CALL["function"])) == 2 and trained.endswith("done<|im_end|>")
    assert (
        "high" not in trained
        and "high" in asking(chat_format, messages[:-1])
        and "low" in asking(chat_format, messages[:-1])
    )


def test_an_end_token_that_swallows_whitespace_is_trained_and_no_word_stops(bpe):
    spec = json.loads(bpe.backend.to_str())
    spec["added_tokens"] = [token | {"rstrip": True} for token in spec["added_tokens"]]
    chat_format = chat.for_training(Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)), bpe.config, "base"))
    assert sequences(chat_format, alternating("q", "a", "q", "a"))[0][1] == "a<|im_end|>" * 2
    assert chat_format.tokenizer.stop_ids == {bpe.eos_id, bpe.special["<|im_end|>"]}
