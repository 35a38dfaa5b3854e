"""Having a model answer rows, and scoring the answers: against the rows' own, or by the user's metric."""

from typing import Any, NamedTuple

import torch

from common.chat import conversations
from common.chat.conversations import Conversation, FieldSettings
from common.chat.examples import Tally
from common.console import UserError, notice
from common.evals import held_out, tasks
from common.evals.scored_rows import Details
from common.inference import prompt_files
from common.inference.answers import Answerer
from common.rl import rewards
from common.sampling import Completion, encode_prompt
from common.tables.records import Row


class _Question(NamedTuple):
    row: Row
    asked: Conversation
    expected: str | None
    ids: list[int]


def score_answers(rows: list[Row], answerer: Answerer, cfg: Any, details: Details, needs_answers: bool) -> dict:
    questions = _questions(rows, answerer, cfg, needs_answers)
    if answerer.chat and answerer.chat.gallery:
        answerer.model.features = answerer.chat.gallery.features(answerer.world.device, cfg.cache_dir)
    completions, turns = _complete(questions, answerer, cfg)
    whole = [[*one.asked.messages, *added] for one, added in zip(questions, turns, strict=False)]
    texts = [completion.text for completion in completions]
    cut = sum(not completion.stopped for completion in completions)
    if answerer.chat and cut:
        notice(f"warning: {cut} of {len(texts)} answers were cut off at max_new_tokens={cfg.max_new_tokens}")

    scores: list[Any] = []
    for text, question in zip(texts, questions, strict=True):
        scores.append(float(tasks.is_right(text, question.expected)) if question.expected else None)
    results: dict[str, Any] = {"rows": len(questions)}
    if judged := [score for score in scores if score is not None]:
        results |= details.mean("accuracy", judged)
    if cfg.metric:
        scores = _by_metric(questions, texts, whole, cfg, answerer)
        results |= details.mean("metric", scores)
    for question, text, score in zip(questions, texts, scores, strict=True):
        asked = question.asked.messages
        prompt = asked if len(asked) > 1 else asked[0]["content"]
        details.add(question.row.where, prompt, question.expected, text, score)
    for row, conversation in zip(details.rows, whole, strict=False):
        row["conversation"] = conversation
    return results


def _questions(rows: list[Row], answerer: Answerer, cfg: Any, needs_answers: bool) -> list[_Question]:
    fields = FieldSettings(**{name: getattr(cfg, name) for name in FieldSettings().values()})
    run = held_out.run_of(cfg.init_from)
    # A base model that learnt from rewards saw its prompts bare. Any other is asked as lm-evaluation-harness asks.
    is_bare = run is not None and run.stage in ("grpo", "ppo")
    questions, tally = [], Tally()
    for row in rows:
        with tally.reading(cfg.skip_bad_rows):
            asked, expected = _parse(row, fields, bool(answerer.chat), needs_answers)
            with row.named_in_errors():
                ids = answerer.encode(asked)
                if not (answerer.chat or is_bare):
                    ids = encode_prompt(answerer.tokenizer, f"Question: {asked.messages[-1]['content']}\nAnswer:")
            questions.append(_Question(row, asked, expected, ids))
    if not questions:
        raise UserError(f"no row can be scored.\n{tally.report('the data')}")
    if tally.notes:
        notice(tally.report("the data"))
    return questions


def _parse(row: Row, fields: FieldSettings, has_roles: bool, needs_answer: bool) -> tuple[Conversation, str | None]:
    """The question, and the expected answer if the row has one."""
    if needs_answer:
        return tasks.exact(conversations.split_transcripts(row, fields), fields)
    try:
        asked = conversations.parse(conversations.split_transcripts(row, fields), fields)
    except UserError:  # the row may lack a reply, which a metric does not need. Any other fault is raised again
        return prompt_files.conversation_of(row, fields, has_roles), None
    replies = [number for number, turn in enumerate(asked.messages) if turn["role"] == "assistant"]
    if not replies or not replies[-1]:
        return asked, None
    expected = tasks.final_answer(asked.messages[replies[-1]]["content"])
    return asked._replace(messages=asked.messages[: replies[-1]]), expected or None


def _complete(questions: list[_Question], answerer: Answerer, cfg: Any) -> tuple[list[Completion], list[list]]:
    """Processes share the work, and all get the result. With tools, each question's added turns come too."""
    world = answerer.world
    mine = range(world.rank, len(questions), world.size)
    generator = torch.Generator(world.device).manual_seed(0)
    written = answerer.all([questions[index].ids for index in mine], cfg, generator)
    turns = [episode.turns for episode in answerer.episodes]

    def in_order(values: list) -> list:
        return [value for _, value in sorted(world.gather(list(zip(mine, values, strict=False))))]

    return in_order(written), in_order(turns)


def _by_metric(questions: list[_Question], texts: list[str], whole: list, cfg: Any, answerer: Answerer) -> list[float]:
    """The scores of the user's metric. Only the main process calls the metric, with all rows."""
    world = answerer.world
    prompts, others = zip(*(conversations.split_prompt(question.row, cfg) for question in questions), strict=True)
    names = dict.fromkeys(name for row in others for name in row)
    columns = {name: [row.get(name) for row in others] for name in names}
    if whole:
        columns["conversation"] = whole
    mine = list(prompts) if world.is_main else []
    return world.broadcast(rewards.call(cfg.metric, "metric", mine, texts, columns, world))
