"""What eval.py can measure. Each task is a method of `Evaluation`, which fills the report."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from common.batching import Shifted, stack
from common.chat import chat, conversations
from common.chat.conversations import Conversation, FieldSettings
from common.chat.examples import Examples, ExampleSettings, Pairs, Tally
from common.chat.splitting import key_of
from common.console import UserError, counted, notice, progress
from common.evals import held_out, jobs, questions
from common.evals.report import Report
from common.inference import bulk, translation
from common.inference.answers import Answerer, add_gallery
from common.inference.text_pairs import read_pairs
from common.parallel import World
from common.rl import rewards
from common.settings import SourceSettings
from common.sources import are_ids, open_sources
from common.tables import id_rows
from common.tables.rows import Row, name_of, rows_for
from common.tokenizer import Tokenizer
from dataset import Windows
from model import IGNORE, nll

BATCH_TOKENS = 2048
_PROMPT_TOKENS = 32  # of a text, that a model is to continue
_CHUNK = 256  # sequences that are sorted by length together
# Settings that change a score, with the tasks that can honour them.
_TASKS_OF = {
    **dict.fromkeys(["system", "chat_template", "template_args"], ["chat", "exact", "preference"]),
    "metrics": ["chat", "exact", "bleu"],
    "tools": ["chat", "exact"],
    "limit": ["chat", "exact", "bleu", "ids", "preference", "choice", "last_word"],
}


class _Scored(NamedTuple):
    """Sums over a sequence's targets and, where rows are shown, its texts."""

    nats: float
    tokens: int
    hits: int  # targets that are the likeliest token
    text_nats: float  # without control tokens, which stand for no text
    size: int  # in bytes
    prompt: str = ""
    expected: str = ""
    likeliest: str = ""  # the likeliest token in each target's place


def choose(cfg: Any, model: Any) -> str:
    """The task that the settings, the model or the first row ask for."""
    task = cfg.task
    if task == "auto":
        if model.config.has_encoder:
            task = "bleu"
        elif cfg.metrics:
            task = "exact"
        elif cfg.messages_field or cfg.prompt_field or cfg.response_field:
            task = "chat"
        elif not callable(cfg.data) and are_ids(cfg, "test"):
            task = "ids"
        else:
            first = held_out.first_row(cfg)
            task = questions.detect(first, cfg.text_field) if first else "text"
    if model.config.has_encoder != (task == "bleu") or (cfg.num_beams > 1 and task != "bleu"):
        raise UserError("a T5 is scored by task=bleu, and only a T5 takes that task and num_beams")
    for name, able in _TASKS_OF.items():
        if getattr(cfg, name) and task not in able:
            raise UserError(f"task={task} has no use for {name}, which is for {', '.join(able)}")
    return task


def _sequence(ids: np.ndarray, weights: np.ndarray) -> Shifted:
    return ids[:-1], np.where(weights[1:] > 0, ids[1:].astype(np.int64), IGNORE)


@dataclass
class Evaluation:
    cfg: Any  # eval.py's settings
    world: World
    model: Any
    tokenizer: Tokenizer
    report: Report
    is_base: bool = False  # a comparison's base model, which reads just the texts if it has no chat tokens
    answerer: Callable[..., Answerer] = Answerer

    def __post_init__(self) -> None:
        if self.cfg.seq_len and "seq_len" in self.cfg.given:
            if self.model.config.is_foreign and self.cfg.seq_len > self.model.config.seq_len:
                raise UserError(f"seq_len is past the {self.model.config.seq_len:,} tokens that this model reads")
            self.model.config.seq_len = self.cfg.seq_len  # so that it also holds where the model writes
        self.seq_len = self.cfg.seq_len or self.model.config.seq_len
        self.scores = self.report.scores
        self.shows_rows = self.cfg.out or self.cfg.compare

    @functools.cached_property
    def lm(self) -> Answerer:
        return self.answerer(self.model, self.tokenizer, self.world, self.cfg, self.cfg.micro_batch_size or 32)

    def _windows(self, seq_len: int) -> Windows:
        cfg = self.cfg
        if callable(cfg.data):
            raise UserError(f"the rows of {name_of(cfg.data)} are no conversations or questions. Text must be in files")
        if self.scores["data"] == held_out.HELD_OUT:
            spans = [span for part in held_out.corpus(cfg, self.tokenizer).val.values() for span in part.spans]
        else:
            settings = SourceSettings(data=cfg.data, val_fraction=0).updated(**cfg.values())
            (source,), _ = open_sources(settings, self.tokenizer, "test")
            validated = {span.path.parent for span in source.val}
            spans = source.val + [span for span in source.train if span.path.parent not in validated]
        windows = Windows(spans, seq_len, self.tokenizer, tails=True)
        if not windows:
            raise UserError(f"{name_of(cfg.data)} is too short to score: it has {windows.tokens} tokens for that")
        return windows

    def text(self) -> None:
        seq_len = self.cfg.seq_len or min(self.seq_len, 2048)
        found = self._losses(self._windows(seq_len), "window")
        self.scores["seq_len"] = seq_len
        if size := sum(found.size):
            self.report.mean("bpb", np.array(found.text_nats) / math.log(2), found.size)
            self.scores["bytes"] = size

    def ids(self) -> None:
        """`accuracy` is the fraction of labels predicted right, and `row_accuracy` that of rows without a mistake."""
        cfg = self.cfg
        if self.scores["data"] == held_out.HELD_OUT:
            (held,) = held_out.corpus(cfg, self.tokenizer).val.values()
            table = held.part(slice(cfg.limit))
        else:
            table = id_rows.Table(cfg, cfg.data, "test", self.tokenizer.size, self.seq_len)
            notice(table.report)
        found = self._losses(table, "row")
        self.report.mean("accuracy", found.hits, found.tokens)
        self.report.mean("row_accuracy", np.equal(found.hits, found.tokens))
        self.scores["rows"] = len(table)

    def _losses(self, rows: Windows | id_rows.Table, unit: str) -> Any:
        """Report the loss of each sequence, and of all. Returns a `_Scored` whose fields are columns."""
        scored = self._score((rows.shifted([index])[0] for index in range(len(rows))), len(rows))
        for number, one in enumerate(scored if self.shows_rows else [], start=1):
            self.report.add(f"{unit} {number}", one.prompt, one.expected, one.likeliest, one.nats / one.tokens)
        found: Any = _Scored._make(zip(*scored, strict=True))
        self.report.mean("loss", found.nats, found.tokens)
        self.scores["tokens"] = sum(found.tokens)
        return found

    def chat(self) -> None:
        """The loss on replies. Where rows are shown or have a job's scores, the model also answers each itself."""
        rows, examples, scored = self._examples(Examples, chat.for_training(self.tokenizer, self.cfg))
        numbers, owners = np.unique(examples.row_numbers, return_inverse=True)  # a row may give several examples
        nats = np.bincount(owners, [one.nats for one in scored])
        counts = np.bincount(owners, [one.tokens for one in scored])
        self.report.mean("loss", nats, counts)
        self.scores |= {"rows": len(numbers), "tokens": int(counts.sum())}
        used = [rows[number] for number in numbers]
        asked = (jobs.asked(row, self.cfg, needs_answer=False) for row in used)
        if self.shows_rows or self.cfg.metrics or jobs.job_of(list(asked), self.cfg):
            self._answer(used, needs_answers=False)
            losses = {rows[number].where: loss for number, loss in zip(numbers, nats / counts, strict=True)}
            for shown in self.report.rows:
                shown["loss"] = losses[shown["row"]]

    def preference(self) -> None:
        """`margin` is log P(chosen) - log P(rejected). A pair is right if its chosen reply is likelier per token."""
        rows, pairs, scored = self._examples(Pairs, chat.format_of(self.tokenizer, self.cfg))
        right, margins = [], []
        for number, chosen, rejected in zip(pairs.row_numbers, scored[::2], scored[1::2], strict=True):
            lead = rejected.nats / rejected.tokens - chosen.nats / chosen.tokens
            right.append(0.5 if abs(lead) < 1e-6 else float(lead > 0))  # a tie is neither won nor lost
            margins.append(rejected.nats - chosen.nats)
            preferred = chosen if right[-1] else rejected
            self.report.add(rows[number].where, chosen.prompt, chosen.expected, preferred.expected, right[-1])
        self.report.mean("accuracy", right)
        self.report.mean("margin", margins)
        self.scores["rows"] = len(pairs)

    def _examples(self, kind: type[Examples], talk: Any) -> tuple[list[Row], Examples, list[_Scored]]:
        cfg, rows = self.cfg, self._rows()
        if max(talk.marker_ids) >= self.model.config.vocab_size:
            if not self.is_base:
                raise UserError(f"{cfg.init_from} has no chat tokens. Run sft.py on it first")
            talk = chat.format_of(self.tokenizer)
        add_gallery(talk, self.model, cfg)
        fields = {name: getattr(cfg, name) for name in FieldSettings().values()}
        settings = ExampleSettings(**fields, seq_len=self.seq_len)
        examples = kind(iter(rows), name_of(cfg.data), talk, settings)
        if trained := self._trained_among(examples.row_numbers, examples.keys):
            rows = [row for number, row in enumerate(rows) if number not in trained]
            examples = kind(iter(rows), name_of(cfg.data), talk, settings)
        self._count(examples.tally)
        if talk.gallery:
            self.model.features = talk.gallery.features(self.world.device, cfg.cache_dir)
        sequences = (_sequence(*side) for index in range(len(examples)) for side in examples[index])
        return rows, examples, self._score(sequences, len(examples.lengths), talk)

    def choice(self) -> None:
        """The likeliest option is the answer; for accuracy_norm, the likeliest per character."""
        right_norm = []
        for row, (prompt, options, gold), scored in self._options(questions.choice):
            losses = np.array([one.nats for one in scored])
            right_norm.append((losses / list(map(len, options))).argmin() == gold)
            self.report.add(row.where, prompt, options[gold], options[losses.argmin()], float(losses.argmin() == gold))
        self.report.mean("accuracy", [shown["score"] for shown in self.report.rows])
        self.report.mean("accuracy_norm", right_norm)

    def last_word(self) -> None:
        """Right if greedy decoding would write the word."""
        for row, (prompt, (word,), _), (one,) in self._options(questions.last_word):
            is_greedy = float(one.hits == one.tokens)
            self.report.add(row.where, prompt, word, one.likeliest.strip(), is_greedy, loss=one.nats)
        self.report.mean("accuracy", [shown["score"] for shown in self.report.rows])
        self.report.mean("word_loss", [shown["loss"] for shown in self.report.rows])
        self.scores["perplexity"] = math.exp(min(700, self.scores["word_loss"]))

    def _options(self, parse: Any) -> Iterator[tuple[Row, questions.Question, list[_Scored]]]:
        """Each row with its question, and the score of each option after the prompt."""
        asked, sequences, tally = [], [], Tally()
        for row in self._rows():
            with tally.reading(self.cfg.skip_bad_rows):
                if self.cfg.image_field != "" and any(map(row.lowered().get, ("image", "images"))):
                    raise row.error("only task=exact and task=chat show pictures. --image_field= leaves them out")
                question = parse(row)
                sequences += [self._continued(question.prompt, one, row, tally) for one in question.options]
                asked.append((row, question))
        self._count(tally, len(asked))
        scored = iter(self._score(sequences, len(sequences)))
        return ((row, question, [next(scored) for _ in question.options]) for row, question in asked)

    def _continued(self, context: str, option: str, row: Row, tally: Tally) -> Shifted:
        """A context with an option after it. As in lm-evaluation-harness, a long one loses its start."""
        tokenizer = self.tokenizer
        prefix = tokenizer.prefix if context.strip() else tokenizer.prefix or [tokenizer.eos_id]
        ids = np.array(prefix + tokenizer.encode(f"{context} {option}"))
        start = min(len(ids) - 1, len(prefix) + len(tokenizer.encode(context.rstrip())))
        if len(ids) > self.seq_len + 1:
            tally.note(f"truncated to seq_len={self.seq_len}", row.where)
        kept = np.arange(len(ids))[-self.seq_len - 1 :]
        kept[: len(tokenizer.prefix)] = 0  # the start token stays
        return _sequence(ids[kept], kept >= start)

    def exact(self) -> None:
        """The model writes an answer, which is compared with the row's or given to the user's metric."""
        self._answer(self._rows(), needs_answers=not self.cfg.metrics)

    def replies(self) -> None:
        """For export.py: the model answers prompts or rows of any kind, or continues pieces of its held-out text."""
        if self.cfg.task != "text":
            return self._answer(list(itertools.islice(bulk.prompt_rows(self.cfg), self.cfg.limit)), False)
        windows = self._windows(min(_PROMPT_TOKENS, self.seq_len // 4))
        indices = range(0, len(windows), math.ceil(len(windows) / (self.cfg.limit or 20)))
        ordinary = ([id for id in ids.tolist() if self.tokenizer.token_bytes[id]] for ids in windows.read(indices))
        texts = filter(str.strip, map(self.tokenizer.decode, ordinary))
        self.cfg = self.cfg.updated(max_new_tokens=min(self.cfg.max_new_tokens, _PROMPT_TOKENS, self.seq_len // 2))
        return self._answer([Row(f"window {n}", {"prompt": text}) for n, text in enumerate(texts, start=1)], False)

    def _answer(self, rows: list[Row], needs_answers: bool) -> None:
        cfg, lm = self.cfg, self.lm
        run = held_out.run_of(cfg.init_from)
        # A base model that learnt from rewards saw its prompts bare. Any other is asked as lm-evaluation-harness asks.
        is_bare = lm.chat or (run and run.stage in ("grpo", "ppo")) or self.scores["task"] == "replies"
        asked, prompts, tally = [], [], Tally()
        for row in rows:
            with tally.reading(cfg.skip_bad_rows):
                question = self._question(row, needs_answers)
                conversation, last = question.conversation, question.conversation.messages[-1]
                if not is_bare:
                    conversation = Conversation([last | {"content": f"Question: {last['content']}\nAnswer:"}])
                prompts.append(lm.encode_row(row, conversation, tally))
                asked.append(question)
        if trained := self._trained_among(range(len(asked)), [[key_of(one.conversation.messages)] for one in asked]):
            kept = [number for number in range(len(asked)) if number not in trained]
            asked, prompts = [asked[number] for number in kept], [prompts[number] for number in kept]
        self._count(tally, len(asked))
        lm.see_pictures()

        answers = self._in_order(range(len(prompts)), lambda mine: lm.answer([prompts[index] for index in mine]))
        for question, answer in zip(asked, answers, strict=True):
            turns = question.conversation.messages
            more = {"stopped": answer.stopped, "truncated": answer.truncated}
            more |= {"conversation": turns + answer.turns} if cfg.tools else {}
            prompt = turns if len(turns) > 1 else turns[0]["content"]
            self.report.add(question.row.where, prompt, question.expected, answer.text, None, **more)
        jobs.score(jobs.job_of(asked, cfg), asked, self.report, lm.chat)
        self.scores["stopped"] = sum(answer.stopped for answer in answers) / len(answers)
        if cfg.metrics:
            given, others = zip(*(conversations.split_prompt(one.row, cfg) for one in asked), strict=True)
            columns = {name: [row.get(name) for row in others] for name in set().union(*others)}
            if cfg.tools:
                columns["conversation"] = [shown["conversation"] for shown in self.report.rows]
            self._apply_metric(list(given), columns)

    def _question(self, row: Row, needs_answer: bool) -> jobs.Asked:
        try:
            return jobs.asked(row, self.cfg, needs_answer)
        except UserError:  # the row may lack a reply, which a metric does not need. Any other fault is raised again
            if needs_answer:
                raise
            return jobs.Asked(row, bulk.conversation_of(row, self.cfg, self.lm))

    def bleu(self) -> None:
        """Rows with the same source are its references."""
        cfg, tally = self.cfg, Tally()
        references: dict[str, list[str]] = {}
        places: dict[str, str] = {}
        pairs = read_pairs(cfg.data, cfg, tally, "test")
        for where, source, target in itertools.islice(pairs, cfg.limit):
            with Row(where, [source, target]).named_in_errors():  # an alphabet may lack a character
                sides = [self.tokenizer.encode(text) for text in (source, target)]
            if max(map(len, sides)) >= self.seq_len:
                tally.note(f"truncated to seq_len={self.seq_len}", where)
            if any(self.tokenizer.unknown_id in ids for ids in sides):
                tally.note("has characters that the tokenizer lacks", where)
            references.setdefault(source, []).append(target)
            places.setdefault(source, where)
        self._count(tally, len(references))
        rows = cfg.micro_batch_size or 32
        scores, outputs = translation.evaluate(self.model, self.tokenizer, references, cfg, rows, self.world)
        self.scores |= scores | {"stopped": sum(one.stopped for one in outputs) / len(outputs)}
        bleu = translation.load_bleu()(tokenize=scores["bleu_tokenize"], effective_order=True)
        for (source, targets), one in zip(references.items(), outputs, strict=True):
            score, more = bleu.sentence_score(one.text, targets).score, {"stopped": one.stopped, "references": targets}
            self.report.add(places[source], source, targets[0], one.text, score, **more)
        if cfg.metrics:
            self._apply_metric(list(references), {"references": list(references.values())})

    def _apply_metric(self, prompts: list[Any], columns: dict[str, list]) -> None:
        """Score the report's rows by the user's functions. Only the main process calls them, with all rows."""
        cfg, world = self.cfg, self.world
        texts = [shown["completion"] for shown in self.report.rows]
        if cfg.metric:  # a reward gets the thinking too, as it does in training
            texts = list(map(questions.after_thinking, texts))
        mine = prompts if world.is_main else []
        parts = list(rewards.score(cfg.metrics, "metric", mine, texts, columns, world).values())
        weights = rewards.weights_of(cfg.metrics, None if cfg.metric else cfg.reward_weights)
        scores = np.dot(weights, world.broadcast(parts))
        self.report.mean("metric", scores)
        for shown, score in zip(self.report.rows, scores, strict=True):
            shown["score"] = score

    def _rows(self) -> list[Row]:
        if not (rows := list(itertools.islice(rows_for(self.cfg, self.cfg.data, "test"), self.cfg.limit))):
            raise UserError(f"{name_of(self.cfg.data)} has no rows")
        return rows

    def _trained_among(self, numbers: ArrayLike, keys: ArrayLike) -> set[int]:
        """The rows to leave out, as a model under test was trained on their prompts. `keys` has a line for each."""
        if self.scores["data"] == held_out.TRAINING or not np.size(keys):
            return set()
        is_trained = np.isin(keys, held_out.trained_keys(self.cfg.init_from, self.cfg.compare)).any(axis=1)
        if is_trained.all():
            notice("all of these prompts were trained on, so these scores are on training data")
            self.scores["data"] = held_out.TRAINING
            return set()
        if trained := set(np.compress(is_trained, numbers).tolist()):
            notice(f"leaving out {counted(len(trained), 'row')}, whose prompts were trained on")
            self.scores["trained_on"] = len(trained)
        return trained

    def _count(self, tally: Tally, rows: int | None = None) -> None:
        """Rows that were cut or left out are part of the result."""
        account = tally.report(name_of(self.cfg.data))
        if rows == 0:
            raise UserError(f"no row can be scored.\n{account}")
        if tally.notes or not self.scores.get("rows"):  # a chat's rows are read twice
            notice(account)
        self.scores["rows"] = rows
        for kind in ("truncated", "dropped"):
            count = tally.count(kind)
            self.scores[kind] = max(count, self.scores.get(kind, 0))

    def _in_order(self, indices: Any, work: Any) -> list:
        """A result for each of the numbers from 0 in `indices`. Processes share the work, and all get the results."""
        mine = indices[self.world.rank :: self.world.size]
        return self.world.in_order(mine, work(mine))

    def _score(self, sequences: Iterable[Shifted], count: int, decoder: Any = None) -> list[_Scored]:
        """Every likelihood comes from here. Rows are padded on the right, where no token sees it."""
        sequences, results = iter(progress("scoring", count, iterable=sequences)), []

        def measure(waiting: list[int]) -> Iterator[_Scored]:
            while waiting:
                size = self.cfg.micro_batch_size or max(1, BATCH_TOKENS // len(chunk[waiting[0]][0]))
                batch, waiting = [chunk[index] for index in waiting[:size]], waiting[size:]
                inputs, targets, *_ = stack(batch, self.world.device)
                values, _ = self.model(inputs, targets, measure=self._nll_and_likeliest)  # (B, T, 2)
                for (ids, labels), row in zip(batch, values.cpu().double().numpy(), strict=True):
                    yield self._summed(ids, labels, row, decoder or self.tokenizer)

        while chunk := list(itertools.islice(sequences, _CHUNK * self.world.size)):
            longest_first = sorted(range(len(chunk)), key=lambda index: -len(chunk[index][0]))
            results += self._in_order(longest_first, measure)
        return results

    def _nll_and_likeliest(self, logits: Tensor, targets: Tensor, *others: Tensor) -> Tensor:
        is_needed = self.shows_rows or self.scores["task"] in ("ids", "last_word")  # on a CPU, argmax is slow
        likeliest = logits.argmax(dim=-1) if is_needed else torch.full_like(targets, IGNORE)
        return torch.stack([nll(logits, targets, *others), likeliest], dim=1)

    def _summed(self, inputs: np.ndarray, targets: np.ndarray, values: np.ndarray, decoder: Any) -> _Scored:
        places = np.flatnonzero(targets != IGNORE)
        targets, losses, likeliest = targets[places], values[places, 0], values[places, 1].astype(int)
        sizes = self.tokenizer.token_bytes[targets]
        shown = (inputs[: places[0] + 1], targets, likeliest) if self.shows_rows else ()
        texts = (decoder.decode(ids.tolist()) for ids in shown)
        hits = (likeliest == targets).sum()
        return _Scored(losses.sum(), len(targets), hits, losses[sizes > 0].sum(), int(sizes.sum()), *texts)
