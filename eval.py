"""Score a model on text, conversations or a benchmark. The last line of the output is one JSON object.

    python eval.py --init_from=out/books --data=other.txt
    python eval.py --init_from=out/chat --compare --out=scores.jsonl
    python eval.py --init_from=out/chat --data=arc-easy.jsonl --limit=300
    python eval.py --init_from=out/small --check_hf

Without --data, a run is scored on the text or the rows that it held out. Raw text and .bin files are scored whole.
Of a prepared folder, the validation part is scored. Of a folder with splits, the test split is, or else the validation.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from common import hf, model_check, parallel
from common.batching import Batch
from common.chat import chat
from common.chat.conversations import FieldSettings, lowered
from common.chat.examples import Examples, ExampleSettings, Pairs, Tally
from common.chat.images import Gallery, VisionSettings, with_vision
from common.chat.packing import PackSettings, Tokens, measure_all
from common.chat.template import TemplateSettings
from common.cli import launch
from common.console import UserError, notice, progress, say
from common.evals import held_out, scored_rows, tasks
from common.evals.answer_scores import score_answers
from common.evals.eval_inputs import data_of_run, detect_task, for_base, with_data
from common.evals.hf_check import compare_with_transformers
from common.inference import translation
from common.inference.answers import Answerer
from common.inference.text_pairs import read_pairs
from common.inference.tools import ToolSettings, ToolUse
from common.parallel import World, evaluating
from common.rl import rewards
from common.rl.rewards import Reward
from common.scoring import score
from common.settings import DeviceSettings, FileSettings, QuantizeSettings, SourceSettings
from common.sources import are_ids, open_sources
from common.tables import id_rows, records
from common.tables.rows import RowSource, name_of, rows_for
from common.tokenizer import Tokenizer
from dataset import Windows
from model import IGNORE, nll
from model_t5 import T5

BATCH_TOKENS = 2048
_Task = Literal["auto", "text", "ids", "chat", "preference", "choice", "last_word", "exact", "bleu"]


@dataclass(kw_only=True)
class Settings(
    DeviceSettings,
    translation.BleuSettings,
    VisionSettings,
    ToolSettings,
    TemplateSettings,
    FieldSettings,
    FileSettings,
    QuantizeSettings,
):
    init_from: str = "out/small"  # a model folder, run folder, adapter or hub id
    data: RowSource = None  # files, folders or globs, or a function in a config; None: the run's held-out data
    task: _Task = "auto"  # what to measure; auto chooses from the model and the fields of the rows
    compare: bool | str = False  # also score the base model of this run, or another model that you name
    metric: Reward | None = None  # in a config: metric(prompts, completions, **columns) scores the model's answers
    reward: Reward | list[Reward] | None = None  # a training recipe's reward serves as the metric
    reward_weights: list[float] | None = None  # one for each reward function
    limit: int | None = None  # score only the first rows of a chat or benchmark file
    text_field: str = "text"  # the field or column that holds the text in a table
    # give none to score token files without checking which tokenizer made them
    tokenizer: Literal["none"] | None = None
    seq_len: int | None = None  # tokens in a window or conversation; None: the model's context, up to 2,048
    # windows or answers per batch; None: the windows that fill 2,048 tokens, or 32 answers
    micro_batch_size: int | None = None
    skip_bad_rows: bool = False  # skip and count malformed rows instead of stopping
    max_new_tokens: int = 256
    out: str | None = None  # write each row's prompt, expected answer, completion and score to this JSONL file
    check_hf: bool = False  # check that transformers computes the same ids and logits from the folder

    MAIN: ClassVar = ["init_from", "data", "compare", "out", "task", "metric", "system", "limit", "max_new_tokens"]
    LIMITS: ClassVar[dict] = {"seq_len": (2, math.inf), "micro_batch_size": (1, math.inf), "limit": (1, math.inf)}
    LIMITS.update(reward_weights=(-math.inf, math.inf))
    TAKES_RECIPES: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.derive(metric=self.metric or rewards.combined(self.reward, self.reward_weights))
        self.derive(out=self.out and str(Path(self.out).expanduser()))


@dataclass
class Evaluation:
    """Each task is a method, which returns the scores and adds the result of each row to `details`."""

    cfg: Settings
    world: World
    model: Any
    tokenizer: Tokenizer
    seq_len: int
    is_base: bool = False  # a comparison's base model, which reads just the texts if it has no chat tokens
    details: scored_rows.Details = field(default_factory=scored_rows.Details)

    @property
    def _shows_rows(self) -> bool:
        return bool(self.cfg.out or self.cfg.compare)

    def text(self) -> dict[str, Any]:
        cfg = self.cfg
        if cfg.limit:
            raise UserError("limit counts the rows of a chat or benchmark file. Text is scored whole")
        if callable(cfg.data):
            raise UserError(f"the rows of {name_of(cfg.data)} are no conversations or questions. Text must be in files")
        own = {name: getattr(cfg, name) for name in ("data", "text_field", "encoding", "use_splits", "tokenizer")}
        given = own | {"val_fraction": 0} if cfg.data else data_of_run(cfg)
        settings = SourceSettings(**given | {"cache_dir": cfg.cache_dir})
        if not cfg.data and are_ids(settings):
            held = id_rows.split(settings, self.tokenizer, self.model.config.seq_len).val
            if not held:
                raise UserError(f"{cfg.init_from} held no rows out. Give --data=FILE")
            return self._score_rows(*held.values())
        with self.world.one_first():
            sources, _ = open_sources(settings, self.tokenizer, "test" if cfg.data else "train")
        spans = [span for source in sources for span in source.val]
        validated = {span.path.parent for span in spans}
        spans += [span for span in sources[0].train if cfg.data and span.path.parent not in validated]
        windows = Windows(spans, self.seq_len, self.tokenizer, tails=True)
        if not windows:
            raise UserError(f"{sources[0].name} is too short to score: it has {windows.tokens} tokens for that")
        rows = cfg.micro_batch_size or max(1, BATCH_TOKENS // self.seq_len)
        count = math.ceil(len(windows) / rows / self.world.size)
        batches = progress("scoring", count, iterable=windows.spread(self.world, rows))
        if not self._shows_rows:
            return score(self.model, batches, self.tokenizer, self.world) | {"seq_len": self.seq_len}
        nats, counts, _, text_nats, sizes = self._by_row(batches, "window")
        results = self.details.ratio("loss", nats, counts) | {"tokens": int(counts.sum()), "seq_len": self.seq_len}
        if sizes.any():
            results |= self.details.ratio("bpb", text_nats / math.log(2), sizes) | {"bytes": int(sizes.sum())}
        return results

    def ids(self) -> dict[str, Any]:
        """Whole rows of input_ids, with their labels."""
        cfg, seq_len = self.cfg, self.cfg.seq_len or self.model.config.seq_len
        table = id_rows.read(cfg, cfg.data, "test", self.tokenizer.size, seq_len, cfg.limit)
        notice(table.report())
        return self._score_rows(id_rows.Selection(table, np.arange(len(table))))

    def _score_rows(self, rows: id_rows.Selection) -> dict[str, Any]:
        """`accuracy` is the fraction of labels predicted right, and `row_accuracy` that of rows without a mistake."""
        size = self.cfg.micro_batch_size or max(1, BATCH_TOKENS // rows.table.longest)
        batches = progress("scoring", None, iterable=rows.spread(self.world, size))
        nats, counts, hits, _, _ = self._by_row(batches, "row")
        results = self.details.ratio("loss", nats, counts) | self.details.ratio("accuracy", hits, counts)
        results |= self.details.mean("row_accuracy", (hits == counts).astype(float).tolist())
        return results | {"rows": len(counts), "tokens": int(counts.sum())}

    def _by_row(self, batches: Iterable[Batch], unit: str) -> np.ndarray:
        """Each row's summed loss, targets and greedy hits, and the loss and the bytes of its text: (5, rows)."""
        mine = []
        with evaluating(self.model):
            for number, batch in enumerate(batches):
                values, _ = self.model(batch.inputs, batch.targets, measure=_nll_and_likeliest)  # (B, T, 2)
                arrays = [part.cpu().numpy() for part in (batch.inputs, batch.targets, values)]
                for inputs, targets, row_values in zip(*arrays, strict=True):
                    if (targets != IGNORE).any():
                        mine.append((number, *self._one_row(inputs, targets, row_values)))
        gathered = sorted(self.world.gather(mine), key=lambda entry: entry[0])  # processes take batches in turn
        for number, (_, sums, texts) in enumerate(gathered if self._shows_rows else [], start=1):
            prompt, expected, likeliest = texts
            self.details.add(f"{unit} {number}", prompt, expected, likeliest, sums[0] / sums[1])
        return np.array([sums for _, sums, _ in gathered]).T

    def _one_row(self, inputs: np.ndarray, targets: np.ndarray, values: np.ndarray) -> tuple[list[float], list[str]]:
        labelled = targets != IGNORE
        prompt, targets = inputs[: labelled.argmax() + 1], targets[labelled]
        losses, likeliest = values[labelled, 0].astype(float), values[labelled, 1].astype(int)
        sizes = self.tokenizer.token_bytes[targets]
        sums = [losses.sum(), len(targets), (likeliest == targets).sum(), losses[sizes > 0].sum(), sizes.sum()]
        shown = (prompt, targets, likeliest) if self._shows_rows else ()
        return sums, [self.tokenizer.decode(ids.tolist()) for ids in shown]

    def chat(self) -> dict[str, Any]:
        """The loss on replies. Where rows are shown, the model also writes each last reply itself."""
        rows, examples = self._examples(Examples)
        scored = self._likelihoods([examples[index][0] for index in range(len(examples))])
        numbers, owners = np.unique(examples.row_numbers, return_inverse=True)  # a row may give several examples
        nats = np.bincount(owners, [tokens[:, 0].sum() for tokens in scored])
        counts = np.bincount(owners, list(map(len, scored)))
        results = self.details.ratio("loss", nats, counts) | {"rows": len(numbers), "tokens": int(counts.sum())}
        if self._shows_rows or self.cfg.metric:
            results |= self._answers([rows[number] for number in numbers], needs_answers=False)
            for shown, loss in zip(self.details.rows, nats / counts, strict=True):
                shown["loss"] = loss
        return results

    def preference(self) -> dict[str, Any]:
        """`margin` is log P(chosen) - log P(rejected). A pair is right if its chosen reply is likelier per token."""
        rows, pairs = self._examples(Pairs)
        scored = self._likelihoods([side for index in range(len(pairs)) for side in pairs[index]])
        nats = np.array([tokens[:, 0].sum() for tokens in scored]).reshape(-1, 2)  # (P, 2): chosen, rejected
        means = nats / np.array(list(map(len, scored))).reshape(-1, 2)
        right = (means[:, 0] < means[:, 1]).astype(float).tolist()
        for index, number in enumerate(pairs.row_numbers if self._shows_rows else []):
            (ids, weights), _ = pairs[index]
            prompt = pairs.chat.decode(ids[: np.argmax(weights > 0)].tolist())
            replies = [pairs.chat.decode(ids[weights > 0].tolist()) for ids, weights in pairs[index]]
            self.details.add(rows[number].where, prompt, replies[0], replies[0 if right[index] else 1], right[index])
        results = self.details.mean("accuracy", right) | self.details.mean("margin", (nats[:, 1] - nats[:, 0]).tolist())
        return results | {"rows": len(pairs)}

    def _examples(self, kind: type[Examples]) -> tuple[list[records.Row], Examples]:
        if kind is Pairs:
            talk = chat.format_of(self.tokenizer, self.cfg)
        else:
            talk = self._with_gallery(chat.for_training(self.tokenizer, self.cfg))
        if max(talk.marker_ids) >= self.model.config.vocab_size:
            if not self.is_base:
                raise UserError(f"{self.cfg.init_from} has no chat tokens. Run sft.py on it first")
            talk = chat.format_of(self.tokenizer)
        fields = {name: getattr(self.cfg, name) for name in FieldSettings().values()}
        rows = list(self._rows())
        examples = kind(iter(rows), name_of(self.cfg.data), talk, ExampleSettings(**fields, seq_len=self.seq_len))
        notice(examples.report())
        if talk.gallery:
            self.model.features = talk.gallery.features(self.world.device, self.cfg.cache_dir)
        return rows, examples

    def choice(self) -> dict[str, Any]:
        """The likeliest option is the answer; for accuracy_norm, the likeliest per character."""
        rows = list(self._text_rows())
        questions = list(map(tasks.choice, rows))
        scored = iter(self._score_options(questions))
        right, right_norm = [], []
        for row, (prompt, options, gold) in zip(rows, questions, strict=True):
            losses = np.array([next(scored)[0] for _ in options])
            right.append(float(losses.argmin() == gold))
            right_norm.append(float((losses / list(map(len, options))).argmin() == gold))
            self.details.add(row.where, prompt, options[gold], options[losses.argmin()], right[-1])
        results = self.details.mean("accuracy", right) | self.details.mean("accuracy_norm", right_norm)
        return results | {"rows": len(questions)}

    def last_word(self) -> dict[str, Any]:
        """Right if greedy decoding would write the word."""
        rows = list(self._text_rows())
        questions = list(map(tasks.last_word, rows))
        scored = self._score_options(questions)
        for row, question, (loss, right, likeliest) in zip(rows, questions, scored, strict=True):
            self.details.add(row.where, question.prompt, question.options[0], likeliest, right, loss=loss)
        results = self.details.mean("accuracy", [right for _, right, _ in scored])
        results |= self.details.mean("word_loss", [loss for loss, _, _ in scored])
        return results | {"perplexity": math.exp(min(700, results["word_loss"] or 0)), "rows": len(scored)}

    def exact(self) -> dict[str, Any]:
        """The model writes an answer, which is compared with the row's or given to the user's metric."""
        return self._answers(list(self._rows()), needs_answers=not self.cfg.metric)

    def _answers(self, rows: list[records.Row], needs_answers: bool) -> dict[str, Any]:
        talk = self._with_gallery(chat.of_model(self.tokenizer, self.cfg))
        if self.cfg.system and not talk and not self.is_base:
            raise UserError(f"{self.cfg.init_from} takes no system prompt: it was not trained to chat")
        tool_use = ToolUse(talk, self.cfg) if self.cfg.tools and (talk or not self.is_base) else None
        answerer = Answerer(self.model, self.tokenizer, talk, self.world, self.cfg.micro_batch_size or 32, tool_use)
        return score_answers(rows, answerer, self.cfg, self.details, needs_answers)

    def bleu(self) -> dict[str, Any]:
        """Rows with the same source are its references."""
        cfg, tally = self.cfg, Tally()
        references: dict[str, list[str]] = {}
        places: dict[str, str] = {}
        fields = FieldSettings(**{name: getattr(cfg, name) for name in FieldSettings().values()})
        pairs = read_pairs(cfg.data, fields, tally, cfg.encoding, cfg.split("test"))
        for where, source, target in itertools.islice(pairs, cfg.limit):
            with records.Row(where, [source, target]).named_in_errors():
                self.tokenizer.encode(source + target)  # an alphabet may lack a character
            references.setdefault(source, []).append(target)
            places.setdefault(source, where)
        if not references:
            raise UserError(f"no row can be scored.\n{tally.report(name_of(cfg.data))}")
        notice(tally.report(name_of(cfg.data)))
        self.model.config.seq_len = self.seq_len
        rows = cfg.micro_batch_size or 32
        scores, outputs = translation.evaluate(self.model, self.tokenizer, references, cfg, rows, self.world)
        own = translation.sentence_bleus(outputs, list(references.values()), scores["bleu_tokenize"])
        if cfg.metric:
            columns = {"references": list(references.values())}
            own = rewards.call(cfg.metric, "metric", list(references), outputs, columns, self.world)
            scores |= self.details.mean("metric", own)
        for (source, targets), text, value in zip(references.items(), outputs, own, strict=True):
            self.details.add(places[source], source, targets[0], text, value)
            self.details.rows[-1] = {"source": source, "output": text, "references": targets} | self.details.rows[-1]
        return scores

    def _with_gallery(self, talk: Any) -> Any:
        if talk and Gallery.of(self.model.config):
            talk.gallery = Gallery.of(with_vision(self.model.config, self.cfg))
        return talk

    def _rows(self) -> Iterator[records.Row]:
        rows = itertools.islice(rows_for(self.cfg, self.cfg.data, "test"), self.cfg.limit)
        if (first := next(rows, None)) is None:
            raise UserError(f"{name_of(self.cfg.data)} has no rows")
        return itertools.chain([first], rows)

    def _text_rows(self) -> Iterator[records.Row]:
        for row in self._rows():
            if self.cfg.image_field != "" and any(map(lowered(row.fields()).get, ("image", "images"))):
                raise UserError(
                    f"{row.where}: only task=exact and task=chat show pictures. --image_field= leaves them out"
                )
            yield row

    def _score_options(self, questions: list[tasks.Question]) -> list[tuple[float, float, str]]:
        """For each option: its summed loss, 1 if greedy decoding would write it, and the likeliest tokens."""
        rows: list[Tokens] = []
        for question in questions:
            for option in question.options:
                whole, context = tasks.continuation_ids(self.tokenizer, question.prompt, option)
                rows.append((np.array(whole), np.arange(len(whole)) >= context))
        if cut := sum(len(ids) > self.seq_len + 1 for ids, _ in rows):
            notice(f"warning: {cut} of {len(rows)} texts are longer than seq_len={self.seq_len}, and lose their start")
        rows = [(ids[-self.seq_len - 1 :], scored[-self.seq_len - 1 :]) for ids, scored in rows]
        results = []
        for (ids, _), tokens in zip(rows, self._likelihoods(rows), strict=True):
            likeliest = tokens[:, 1].astype(int).tolist()
            is_greedy = likeliest == ids[len(ids) - len(tokens) :].tolist()
            results.append((float(tokens[:, 0].sum()), float(is_greedy), self.tokenizer.decode(likeliest).strip()))
        return results

    def _likelihoods(self, rows: Sequence[Tokens]) -> list[np.ndarray]:
        """For each sequence, each target's loss and the likeliest token in its place: (targets, 2)."""
        layout, results = PackSettings(micro_batch_tokens=BATCH_TOKENS), []
        for start in progress("scoring", None, iterable=range(0, len(rows), 256)):
            examples = [[row] for row in rows[start : start + 256]]
            measured = measure_all(self.model, examples, _nll_and_likeliest, layout, self.world)
            results += [tokens.double().numpy() for tokens in measured]
        return results


def nll_and_greedy(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    return torch.stack([nll(logits, targets, places), logits.argmax(dim=-1) == targets], dim=1)


def _nll_and_likeliest(logits: Tensor, targets: Tensor, places: Tensor) -> Tensor:
    return torch.stack([nll(logits, targets, places), logits.argmax(dim=-1)], dim=1)


def _evaluate(cfg: Settings, world: World, name: str, is_base: bool = False) -> tuple[dict, scored_rows.Details]:
    """The model is loaded here, so that a comparison holds only one at a time."""
    model, tokenizer = hf.load(name, world.device, world.dtype, cfg.quantize)
    task = detect_task(cfg, isinstance(model, T5))
    world = replace(world, switched_off=set())
    model_check.speed_up(model, world, packs=task in ("chat", "preference", "choice", "last_word"))
    evaluation = Evaluation(cfg, world, model, tokenizer, cfg.seq_len or min(model.config.seq_len, 2048), is_base)
    with world.autocast():
        return {"task": task} | getattr(evaluation, task)(), evaluation.details


def _score(cfg: Settings, world: World) -> dict[str, Any]:
    base_name = held_out.base_of(cfg.init_from) if cfg.compare is True else cfg.compare
    base_cfg = for_base(cfg, base_name) if base_name else cfg
    results, details = _evaluate(cfg, world, cfg.init_from)
    base_details = None
    if base_name:
        base_results, base_details = _evaluate(base_cfg, world, base_name, is_base=True)
        if shown := scored_rows.side_by_side(details, base_details):
            say(f"{shown}\n")
        say(f"base:  {base_name}\ntuned: {cfg.init_from}\n")
        say(scored_rows.table(results, details, base_results, base_details))
        results["base"] = base_results
    if cfg.out and world.is_main:
        scored_rows.write(Path(cfg.out), details, base_details)
    return results


def main(cfg: Settings) -> None:
    scores = bool(cfg.data or cfg.compare or cfg.out or not cfg.check_hf)
    cfg = with_data(cfg) if scores else cfg
    with parallel.start(cfg) as world, torch.no_grad():
        results = _score(cfg, world) if scores else {}
        if cfg.check_hf:
            results |= compare_with_transformers(cfg.init_from)
        say(json.dumps(results))
    if not results.get("hf_matches", True):
        raise UserError(f"transformers computes something else from {cfg.init_from} than this code does")


if __name__ == "__main__":
    launch(main, Settings)
