"""A Modelfile for Ollama. Its template is in Go's language, so it is rebuilt from what the chat template writes."""

import os

from common import chat
from common.console import UserError, notice
from common.conversations import Conversation
from common.tokenizer import Tokenizer

SYSTEM, PROMPT, RESPONSE = "{{ .System }}", "{{ .Prompt }}", "{{ .Response }}"


def modelfile(gguf_name: str, tokenizer: Tokenizer, context: int) -> str:
    lines = [f'FROM "./{gguf_name}"', f"PARAMETER num_ctx {min(context, 4096)}"]
    lines += [f'PARAMETER stop "{tokenizer.decode([id])}"' for id in sorted(tokenizer.stop_ids)]
    talk = chat.of_model(tokenizer)
    try:
        template, system = _template(talk) if talk else (PROMPT, "")
    except UserError as error:
        notice(f"warning: the Modelfile has no TEMPLATE, so Ollama will guess one: {error}")
        template = system = ""
    lines += [f'{name} """{text}"""' for name, text in (("TEMPLATE", template), ("SYSTEM", system)) if text]
    return "\n".join([*lines, ""])


def _template(talk: chat.Chat) -> tuple[str, str]:
    """One exchange, which Ollama repeats, and the system prompt that the model gets by default."""

    def render(*turns: tuple[str, str], asking: bool = False) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        text = "".join(piece for _, piece in talk.template.render(Conversation(messages), asking))
        return text.removeprefix(talk.tokenizer.decode(talk.tokenizer.prefix))  # llama.cpp adds that itself

    opening = [("system", SYSTEM), ("user", "earlier"), ("assistant", RESPONSE)]
    first, second = render(*opening[:2], asking=True), render(*opening, ("user", PROMPT), asking=True)
    # The two end in the same user's turn, and begin with the same system turn.
    question = os.path.commonprefix([first.replace("earlier", PROMPT)[::-1], second[::-1]])[::-1]
    end = talk.tokenizer.decode([talk.end_id])
    before, found, after = question.partition(PROMPT)
    question = before.rpartition(end)[2].lstrip("\n") + found + after
    system = first.replace("earlier", PROMPT).removesuffix(question)
    reply = RESPONSE + second.partition(RESPONSE)[2].removesuffix(question)
    head, _, tail = system.partition(SYSTEM)
    default = render(("user", PROMPT), asking=True).removesuffix(question).removeprefix(head).removesuffix(tail)
    if render(("user", PROMPT), asking=True) != system.replace(SYSTEM, default) * bool(default) + question:
        raise UserError("the chat template does not write the system prompt as a turn of its own")
    return f"{{{{ if .System }}}}{system}{{{{ end }}}}{question}{reply}", default
