"""GRPO and PPO."""

import json
import math
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from helpers import TINY_RL, call, crash_at, in_turn, metrics, shared, weights_bytes, write_rows
from safetensors.torch import load_file

import grpo
import ppo
from common import cli, hf
from common.batching import Batch
from common.build import Plan
from common.console import UserError
from common.parallel import World
from common.rl import rollouts
from common.run_folder import RunFolder

CPU = World(torch.device("cpu"))
NEEDED = {"init_from": "x", "data": "x", "reward": print}
SCRIPTS = pytest.mark.parametrize("script", [grpo, ppo], ids=["grpo", "ppo"])


@pytest.fixture
def task(tmp_path):
    """Prompts for the chat model, whose reward is for writing what a column says."""
    rows = [{"prompt": "us" + " sees" * (i % 3), "wanted": "sea"} for i in range(30)]
    config = tmp_path / "task.py"
    config.write_text(
        f"data = {str(write_rows(tmp_path / 'prompts.jsonl', rows))!r}\n"
        "def reward(prompts, completions, wanted):\n"
        "    return [float(word in text) + len(text) / 100 for word, text in zip(wanted, completions)]\n"
    )
    return config


@pytest.fixture
def learn(tmp_path, chat_run, task):
    def run(script, *configs, name="run", **changes):
        call(script.__name__, task, *configs, **TINY_RL | {"init_from": chat_run, "out_dir": tmp_path / name} | changes)
        return tmp_path / name

    return run


@pytest.mark.parametrize("reduction", ["grpo", "bnpo", "dr_grpo"])
@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_the_grpo_loss_and_its_gradient_are_trls(reduction, ratio):
    import trl

    cfg = grpo.Settings(
        **NEEDED, reduction=reduction, ratio=ratio, kl_coef=0.3, clip_low=0.1, clip_high=0.25, max_new_tokens=7
    )
    torch.manual_seed(0)
    lengths, advantages = torch.tensor([5, 1, 3, 4, 2, 5]), torch.randn(6)
    mask, log_probs = torch.arange(5) < lengths[:, None], (-torch.rand(6, 5)).requires_grad_()
    old, reference = (log_probs.detach() + 0.4 * torch.randn(6, 5) for _ in range(2))

    batch = Batch(mask, mask, 0, 0, counts=lengths.tolist())
    losses, _, clipped = grpo.grpo_loss(
        log_probs[mask], old[mask], reference[mask], batch.spread(advantages), batch, cfg
    )
    ours = (losses * batch.spread(grpo.token_weights(lengths, cfg))).mean()

    trainer = MagicMock(
        loss_type=reduction, importance_sampling_level=ratio, beta=0.3, epsilon_low=0.1, epsilon_high=0.25
    )
    trainer.configure_mock(max_completion_length=7, current_gradient_accumulation_steps=1, top_entropy_quantile=1.0)
    trainer.configure_mock(
        use_vllm=False, aux_loss_enabled=False, _entropy_bonus_enabled=False, off_policy_mask_threshold=None
    )
    trainer.args, trainer._metrics = (
        SimpleNamespace(delta=None, use_bias_correction_kl=True),
        defaultdict(lambda: defaultdict(list)),
    )
    trainer.accelerator = SimpleNamespace(gather=lambda x: x, reduce=lambda x, **_: x)
    trainer._get_per_token_logps_and_entropies.return_value = (log_probs, torch.zeros(6, 5), None)
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask.long())
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": reference}
    theirs = trl.GRPOTrainer._compute_loss(trainer, None, inputs)
    assert clipped.any() and not clipped.all()
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, log_probs)) for loss in (ours, theirs)))


def test_group_advantages_by_hand_and_zero_for_equal_rewards():
    rewards = torch.tensor([0.0, 1, 2, 0.7, 0.7, 0.7])
    advantages = grpo.group_advantages(rewards, grpo.Settings(**NEEDED, group_size=3))
    assert advantages[:3].tolist() == pytest.approx([-1, 0, 1], abs=1e-3) and not advantages[3:].any()
    assert grpo.group_advantages(2 * rewards, grpo.Settings(**NEEDED, group_size=3, scale_rewards=False))[0] == -2


def test_gae_returns_and_whitening_by_hand_on_completions_of_different_lengths():
    cfg = ppo.Settings(**NEEDED, gamma=0.5, gae_lambda=0.5, kl_coef=0.1, whiten=False)
    inputs = (
        torch.tensor([1.0, 3.0]),
        [torch.tensor([2.0, 0.0]), torch.tensor([10.0])],
        [torch.tensor([0.2, 0.6]), torch.ones(1)],
    )
    advantages, returns = ppo.advantages_and_returns(*inputs, cfg)
    # Rewards -0.2, 1 and 2. Deltas -0.2 + 0.3 - 0.2 and 1 - 0.6, so -0.1 + 0.25 * 0.4 = 0; and 2 - 1.
    assert torch.cat(advantages).tolist() == pytest.approx([0, 0.4, 1], abs=1e-6)
    assert torch.cat(returns).tolist() == pytest.approx([0.2, 1, 2])
    cfg = cfg.updated(whiten=True)
    whitened, same_returns = ppo.advantages_and_returns(*inputs, cfg)
    spread = math.sqrt(1.16 / 3 - (1.4 / 3) ** 2)
    assert torch.cat(whitened).tolist() == pytest.approx([(a - 1.4 / 3) / spread for a in (0, 0.4, 1)], rel=1e-4)
    assert torch.equal(torch.cat(returns), torch.cat(same_returns))


def test_ppos_clipped_losses_and_their_gradients_by_hand():
    cfg = ppo.Settings(**NEEDED)
    values = torch.tensor([0.1, 0.9, -0.5], requires_grad=True)  # near the old value, past the clip, and worse
    losses = ppo.value_loss(values, torch.zeros(3), torch.ones(3), cfg)
    assert losses.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert torch.autograd.grad(losses.sum(), values)[0].tolist() == pytest.approx([-0.9, 0, -1.5])
    log_ratio = torch.tensor([1.5, 1.5, 0.5]).log().requires_grad_()
    losses, clipped = rollouts.clipped_loss(log_ratio, torch.tensor([2.0, -2, -2]), cfg)
    assert losses.tolist() == pytest.approx([-2.4, 3, 1.6]) and clipped.tolist() == [True, False, True]
    assert torch.autograd.grad(losses.sum(), log_ratio)[0].tolist() == pytest.approx([0, 3, 0])


def test_log_probabilities_are_those_of_the_distribution_that_was_sampled(chat_run, task):
    cfg = cli.read(
        grpo.Settings, [str(task), "--init_from=x", "--temperature=2", "--max_new_tokens=1", "--batch_size=1"]
    )
    cfg, (model, tokenizer) = cfg.updated(rollout_batch_size=4000), hf.load(str(chat_run), CPU.device)
    rollout = rollouts.Prompts(cfg, tokenizer, CPU).roll_out(
        model, range(1), 1, Plan(cfg, CPU, None, None, group_size=2000)
    )
    rollout.examples = rollout.examples[:200]
    log_probs, tokens = torch.cat(rollout.measure(model)), [completion.ids[0] for completion in rollout.completions]
    assert tokens.count(tokens[log_probs.argmax()]) / 2000 == pytest.approx(log_probs.max().exp().item(), abs=0.03)


@SCRIPTS
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 4, "lr": 0.02}], ids=str)
def test_the_reward_rises_and_the_kl_starts_at_zero(learn, script, changes):
    rows = metrics(
        learn(script, max_steps=16, batch_size=4 if script is grpo else 24, eval_every=0, save_every=0, **changes)
    )
    assert abs(rows[0]["kl"]) < 1e-5 < 0.01 < rows[-1]["kl"]
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.3
    assert {"entropy", "length", "clipped", "val_reward"} <= set(rows[-1])


def test_the_first_ratio_is_1_and_later_updates_are_clipped(learn):
    tight = {"clip_low": 1e-4, "clip_high": 1e-4, "max_steps": 1}
    assert metrics(learn(grpo, name="once", max_steps=1), "clipped") == [0]
    with pytest.raises(UserError, match="cannot be honoured.*every ratio is 1"):
        learn(grpo, name="tight", **tight)
    assert metrics(learn(ppo, name="ppo", ppo_epochs=1, minibatches=1, **tight), "clipped") == [0]
    assert metrics(learn(grpo, name="twice", updates_per_rollout=2, **tight), "clipped")[0] > 0.1


@SCRIPTS
def test_micro_batches_and_padding_do_not_change_a_step(learn, script):
    whole, pieces = (
        metrics(learn(script, max_steps=1, **x))[0]
        for x in ({}, {"name": "b", "micro_batch_size": 2, "packing": False})
    )
    for name in ("loss", "grad_norm", "entropy"):
        assert pieces[name] == pytest.approx(whole[name], rel=1e-3, abs=1e-5)


@SCRIPTS
@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}], ids=str)
def test_a_crashed_run_ends_bit_identical_with_the_original_reference(learn, script, changes):
    with crash_at(script, 4):
        learn(script, **changes)
    folder, unbroken = learn(script, **changes), learn(script, name="unbroken", **changes)
    assert weights_bytes(folder) == weights_bytes(unbroken) and metrics(folder, "kl") == metrics(unbroken, "kl")


def test_the_policy_is_plain_and_the_critic_stands_apart(learn, chat_run):
    folder = learn(ppo)
    assert load_file(folder / "model.safetensors").keys() == load_file(chat_run / "model.safetensors").keys()
    critic, report = transformers.AutoModelForTokenClassification.from_pretrained(
        folder / "critic", output_loading_info=True
    )
    assert not any(report.values()) and critic.score.weight.any()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r"reward raised ZeroDivisionError.*faulty.py, line 5"),
        ("[float('nan')] * len(prompts)", "reward returned nan for the completion"),
        ("[1.0]", r"reward returned 1 rewards for \d+ completions"),
        ("None", "must return a list of numbers"),
    ],
)
@pytest.mark.parametrize(("calls", "saved"), [(2, 1), (3, 2)])  # in the rollout of step 2, and in its validation
def test_a_faulty_reward_gets_a_message_with_the_run_saved(learn, tmp_path, fault, message, calls, saved):
    config = tmp_path / "faulty.py"
    config.write_text(
        "_calls = []\n"
        "def reward(prompts, completions, **columns):\n"
        "    _calls.append(1)\n"
        f"    if len(_calls) > {calls}:\n"
        f"        return {fault}\n"
        "    return [len(text) for text in completions]\n"
    )
    with pytest.raises(UserError, match=message):
        learn(grpo, config, eval_every=2, save_every=0)
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [saved]
    assert metrics(learn(grpo, eval_every=2, save_every=0), "step") == [1, 2, 3, 4, 5]


def test_every_stage_runs_and_resumes_on_two_processes_sharded_or_not(
    tmp_path, chat_run, base_run, task, pair_file, text_file
):
    """Completions end at different lengths, and with one prompt a process has none."""
    rl = TINY_RL | {"configs": [task], "init_from": chat_run, "max_steps": 3, "batch_size": 3, "eval_every": 0}
    plain = {
        name: value for name, value in rl.items() if name not in ("configs", "kl_coef", "max_new_tokens", "temperature")
    }
    stages = {
        "grpo": ("grpo", rl | {"batch_size": 1, "lora_rank": 2, "updates_per_rollout": 2}),
        "ppo": ("ppo", rl),
        "dpo": ("dpo", plain | {"data": pair_file, "batch_size": 1, "nll_coef": 0.1}),
        "distill": ("pretrain", plain | {"data": text_file, "teacher": base_run, "seq_len": 16, "val_tokens": 64}),
    }
    jobs = {}
    for name, (script, run) in stages.items():
        sharded = run | {"zero_stage": 3}
        jobs |= {
            f"{name}-ddp": (script, run),
            f"{name}-3": (script, sharded),
            f"{name}-stop": (script, sharded | {"stop_at": 2}),
        }
        jobs[f"{name}-resume"] = (script, sharded | {"out_dir": tmp_path / f"{name}-stop"})
    in_turn(tmp_path, jobs)
    for name in stages:
        assert weights_bytes(tmp_path / f"{name}-stop") == weights_bytes(tmp_path / f"{name}-3")
        for figure in ("loss", "grad_norm"):
            assert metrics(tmp_path / f"{name}-3", figure) == pytest.approx(
                metrics(tmp_path / f"{name}-ddp", figure), rel=2e-3, abs=1e-5
            )


def test_prompts_are_read_as_in_sft_and_every_call_gets_every_column(chat_run, task):
    rows = [
        {"instruction": "DO", "input": "THIS", "system_prompt": "KINDLY", "w": 1},
        {"prompt": "", "question": "WHY"},
    ]
    rows.append({"prompt": json.dumps([{"role": "user", "content": "HOW"}, {"role": "assistant", "content": "SO"}])})
    cfg = grpo.Settings(
        **NEEDED | {"data": lambda: rows, "reward": lambda p, c, w, **rest: [0] * len(c)},
        batch_size=1,
        max_new_tokens=1,
    )
    model, tokenizer = hf.load(str(chat_run), CPU.device)
    prompts = rollouts.Prompts(cfg, tokenizer, CPU)
    texts = [tokenizer.decode(row.ids) for row in prompts.rows]
    assert "KINDLY" in texts[0] and "DO\n\nTHIS" in texts[0] and texts[1].replace("WHY", "HOW") == texts[2]
    plan = Plan(cfg, CPU, prompts, None, group_size=1)
    assert [prompts.roll_out(model, [place], 1, plan).rewards.item() for place in range(3)] == [0, 0, 0]


def test_the_arithmetic_recipes_run_on_a_base_model_without_a_template(tmp_path, capsys):
    call("pretrain", "config/arithmetic.py", out_dir=tmp_path / "base", max_steps=20)
    for name in ("grpo", "ppo"):
        call(name, f"config/{name}.py", init_from=tmp_path / "base", out_dir=tmp_path / name, max_steps=1, batch_size=4)
        assert metrics(tmp_path / name, "val_stopped")[0] > 0.8


@SCRIPTS
def test_the_gsm8k_recipes_read_gsm8k_and_reward_its_own_answers(script, bpe):
    path = shared("math/gsm8k-test.jsonl")
    cfg = cli.read(script.Settings, [f"config/{script.__name__}_gsm8k.py", f"--data={path}"])
    rows = rollouts.Prompts(cfg, bpe, CPU).rows[:50]
    answers = [row.columns["answer"] for row in rows]
    assert rows[0].given == json.loads(path.read_text().partition("\n")[0])["question"]
    assert (
        cfg.reward(rows, answers, answer=answers) == [1] * 50
        and cfg.reward(rows, ["-1"] * 50, answer=answers) == [0] * 50
    )


def config_of(tmp_path, text):
    (tmp_path / "extra.py").write_text(text)
    return tmp_path / "extra.py"


def test_several_rewards_are_weighted_and_each_is_logged(learn, tmp_path):
    text = "def one(p, c, **_): return [1] * len(c)\ndef size(p, c, **_): return map(len, c)\n"
    config = config_of(tmp_path, text + "reward = [one, size]\nreward_weights = [3, -0.5]\n")
    (row,) = metrics(learn(grpo, config, max_steps=1))
    assert row["reward/one"] == 1 and row["reward"] == pytest.approx(3 - 0.5 * row["reward/size"])
    with pytest.raises(UserError, match="has 1 numbers, but there are 2"):
        learn(grpo, config, reward_weights=[1])


def test_skipping_groups_of_equal_rewards_leaves_the_step_as_it_is(learn, tmp_path, monkeypatch):
    config = config_of(tmp_path, "def reward(p, c, **_): return [len(b) * (a == 'us') for a, b in zip(p, c)]\n")
    (skipping,) = metrics(learn(grpo, config, max_steps=1, kl_coef=0))
    monkeypatch.setattr(grpo, "worth_training", lambda advantages, *_: list(range(len(advantages))))
    (whole,) = metrics(learn(grpo, config, name="whole", max_steps=1, kl_coef=0))
    assert 0 < skipping["equal_groups"] < 1 and skipping["tokens"] < whole["tokens"]
    for name in ("loss", "grad_norm"):
        assert skipping[name] == pytest.approx(whole[name], rel=1e-4)


@SCRIPTS
def test_a_run_that_can_learn_nothing_names_the_cause(learn, tmp_path, script, capsys):
    config = config_of(tmp_path, "def reward(p, c, **_): return [0] * len(c)\n")
    learn(script, config, max_steps=2, max_new_tokens=1, temperature=0.1)
    assert "teach nothing, as none beat another. All were cut off (max_new_tokens=1)" in capsys.readouterr().err


def test_a_student_moves_toward_its_teacher_without_any_reward(chat_run, chat_file, tmp_path):
    options = TINY_RL | {"data": chat_file, "init_from": chat_run, "kl_coef": 0, "eval_every": 0, "save_every": 0}
    call("grpo", **options | {"max_steps": 1}, teacher=chat_run, group_size=1, out_dir=tmp_path / "same")
    assert metrics(tmp_path / "same", "teacher_kl") == [pytest.approx(0, abs=1e-5)]

    student, tokenizer = hf.load(str(chat_run), CPU.device)
    student.lm_head.weight.data *= 0.5
    hf.save(tmp_path, student, tokenizer)
    options |= {"init_from": tmp_path, "max_steps": 20, "batch_size": 32, "temperature": 1}
    call("grpo", **options, teacher=chat_run, group_size=1, out_dir=tmp_path.with_name("distilled"))
    gaps = metrics(tmp_path.with_name("distilled"), "teacher_kl")
    assert 0 < sum(gaps[-5:]) < 0.7 * sum(gaps[:5])


def test_a_system_prompt_with_an_empty_question_is_named(learn, tmp_path):
    data = write_rows(tmp_path / "empty.jsonl", [{"system": "Be kind.", "question": ""}])
    with pytest.raises(UserError, match="empty.jsonl, line 1"):
        learn(grpo, data=data)


def test_ppo_logs_its_critics_gradient_norm_and_counts_a_failed_one(learn, monkeypatch, capsys):
    assert metrics(learn(ppo, max_steps=1), "critic_grad_norm")[0] > 0
    loss, factors = ppo.value_loss, iter([math.nan])
    monkeypatch.setattr(ppo, "value_loss", lambda *arguments: loss(*arguments) * next(factors, 1))
    assert metrics(learn(ppo, name="failed", max_steps=1), "critic_grad_norm") == [None]
    assert "step 1 is skipped" in capsys.readouterr().err
