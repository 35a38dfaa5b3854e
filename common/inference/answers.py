"""Opening a model of any kind, and having it answer prompts. generate.py, eval.py and flatlm.load share this."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from common import devices, hf, model_check
from common.chat.chat import Chat, of_model
from common.chat.conversations import Conversation, FieldSettings, parse_prompt, user_turn
from common.chat.examples import Tally
from common.chat.images import Gallery, VisionSettings, with_vision
from common.chat.template import TemplateSettings
from common.console import UserError, notice, progress
from common.finding import valid_text
from common.inference import translation
from common.inference.tools import Episode, ToolSettings, ToolUse
from common.parallel import World
from common.sampling import complete, encode_prompt
from common.settings import DeviceSettings, QuantizeSettings
from common.tables.rows import Row
from common.tokenizer import Tokenizer

MAX_BATCH_TOKENS = 2**15  # of prompts and completions, padding included: long prompts go in smaller batches


@dataclass
class ModelSettings(
    DeviceSettings, translation.BeamSettings, VisionSettings, ToolSettings, TemplateSettings, QuantizeSettings
):
    init_from: str = "out/small"  # a model folder, run folder, adapter or hub id


@dataclass
class PromptSettings(translation.BeamSettings):
    batch_size: int = 64  # how many prompts to complete at once, at most
    seed: int | None = None  # the same seed gives the same samples; None: new ones each time
    raw: bool = False  # do not apply the chat template to the prompt


class Answer(NamedTuple):
    text: str
    stopped: bool  # it ended by itself, and was not cut
    truncated: bool  # the prompt is longer than the context, so the model saw only a part of it
    turns: list[dict]  # with tools: the calls, their results and the last reply


def open_model(name: str, cfg: ModelSettings, world: World) -> tuple[Any, Tokenizer]:
    if world.dtype != torch.float32 and cfg.dtype == "auto":
        stored = hf.find(name)
        if not stored.adapter and (least := stored.least_dtype()):
            world.dtype = torch.float32 if world.device.type == "cpu" else least
        world.suit(stored.config, cfg.dtype)
    model, tokenizer = hf.load(name, world.device, world.dtype, cfg.quantize, cfg.allow_changed_code)
    model_check.speed_up(model, world)
    return model, tokenizer


class Answerer:
    """A model with its way of being asked. Settings that this kind of model cannot honour are refused."""

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        world: World,
        cfg: ModelSettings,
        batch_size: int,
        seed: int | None = 0,
        raw: bool = False,
    ) -> None:
        self.model, self.tokenizer, self.world, self.cfg = model, tokenizer, world, cfg
        self.batch_size = batch_size
        self.generator = torch.Generator(world.device)
        self.generator.manual_seed(self.generator.seed() if seed is None else seed)
        self.chat = None if raw else of_model(tokenizer, cfg)  # None: the model continues the text as it is
        for name in ("chat", "system", "image", "chat_template", "template_args"):
            if getattr(cfg, name, None) and not self.chat:
                reason = "raw=True turns the template off" if raw else "it was not trained to chat. Run sft.py on it"
                reason = "it is a T5" if model.config.has_encoder else reason
                raise UserError(f"{tokenizer.name} takes no --{name}: {reason}")
        if cfg.num_beams > 1 and not model.config.has_encoder:
            raise UserError(f"num_beams is for a T5, and {tokenizer.name} is a decoder")
        if cfg.num_beams > 1 and cfg.temperature and cfg.given & {"temperature", "top_k", "top_p"}:
            raise UserError("beam search does not sample: give num_beams, or temperature, top_k and top_p")
        self.tool_use = ToolUse(self.chat, cfg) if cfg.tools else None
        add_gallery(self.chat, model, cfg)

    def encode(self, conversation: Conversation) -> list[int]:
        """A prompt's ids, which may exceed the context. If it has pictures, call `see_pictures` afterwards."""
        if self.chat:
            conversation = self.tool_use.offered(conversation) if self.tool_use else conversation
            return self.chat.prompt(conversation, self.model.config.seq_len)
        if any("images" in turn for turn in conversation.messages):
            raise UserError("this model reads no pictures")
        texts = [turn["content"] for turn in conversation.messages]
        if self.model.config.has_encoder:
            return translation.encode_sources(["\n".join(texts)], self.tokenizer, sys.maxsize)[0]
        return encode_prompt(self.tokenizer, "".join(texts))

    def encode_row(self, row: Row, conversation: Conversation, tally: Tally) -> list[int]:
        with row.named_in_errors():
            ids = self.encode(conversation)
        if len(ids) > self.model.config.seq_len:
            tally.note(f"truncated to the context of {self.model.config.seq_len} tokens", row.where)
        return ids

    def see_pictures(self) -> None:
        """Give the model the features of the pictures in all prompts that were encoded so far."""
        if self.chat and self.chat.gallery:
            self.model.features = self.chat.gallery.features(self.world.device, self.cfg.cache_dir)

    def answer(self, prompts: Sequence[list[int]]) -> list[Answer]:
        """The answers in order. A batch that runs out of memory is halved."""
        waiting = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # so that little is padded
        new_tokens = min(self.cfg.max_new_tokens, self.model.config.seq_len)
        answers: dict[int, Answer] = {}
        with progress("answering", len(prompts), unit=" prompts", disable=len(prompts) <= self.batch_size) as bar:
            while batch := waiting[: self.batch_size]:
                tokens_each = self.cfg.num_beams * (len(prompts[batch[-1]]) + new_tokens)
                batch = batch[: max(1, MAX_BATCH_TOKENS // tokens_each)]
                try:
                    with self.world.autocast():
                        answers.update(zip(batch, self._write([prompts[index] for index in batch]), strict=True))
                except Exception as error:
                    if len(batch) == 1 or not devices.out_of_memory(error):
                        raise
                    self.batch_size = len(batch) // 2
                    notice(f"{self.world.device} ran out of memory: going on with batch_size={self.batch_size}")
                    continue
                del waiting[: len(batch)]
                bar.update(len(batch))
        return [answers[index] for index in range(len(prompts))]

    def _write(self, prompts: list[list[int]]) -> list[Answer]:
        context = self.model.config.seq_len
        if self.tool_use:
            results = self.tool_use.complete(self.model, prompts, self.cfg, self.generator, 1, context)
        else:
            write = translation.complete_sources if self.model.config.has_encoder else complete
            results = [(one, Episode()) for one in write(self.model, self.tokenizer, prompts, self.cfg, self.generator)]
        together = zip(prompts, results, strict=True)
        return [Answer(one.text, one.stopped, len(ids) > context, episode.turns) for ids, (one, episode) in together]

    def texts(self, conversations: Iterable[Conversation]) -> list[str]:
        """Just the answers' texts. Those cannot show what was cut, so it is counted aloud."""
        prompts = list(map(self.encode, conversations))
        self.see_pictures()
        answers = self.answer(prompts)
        self.report_cuts(answers)
        return [answer.text for answer in answers]

    def report_cuts(self, answers: list[Answer]) -> None:
        if count := sum(answer.truncated for answer in answers):
            notice(f"prompts truncated to the context of {self.model.config.seq_len} tokens: {count:,}")
        count = sum(not answer.stopped for answer in answers)
        if count and (self.chat or self.model.config.has_encoder):  # plain text has no end to reach
            notice(f"replies cut off at max_new_tokens={self.cfg.max_new_tokens}: {count:,}")


def add_gallery(chat: Chat | None, model: Any, cfg: ModelSettings) -> None:
    if chat and Gallery.of(model.config):
        chat.gallery = Gallery.of(with_vision(model.config, cfg))
    elif cfg.vision_tower or cfg.image_tokens or getattr(cfg, "image", None):
        raise UserError(f"{cfg.init_from} reads no pictures. sft.py teaches it with --vision_tower")


def asking(prompt: Any, where: str = "the prompt", images: Sequence[str] = ()) -> Conversation:
    """The conversation of a text, a list of messages, or a row."""
    if isinstance(prompt, str):
        return Conversation([user_turn(valid_text(prompt, where), images)])
    return parse_prompt(Row(where, prompt if isinstance(prompt, dict) else {"messages": prompt}), FieldSettings())
