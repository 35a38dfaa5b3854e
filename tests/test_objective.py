"""Distillation and token weights."""

import pytest
import torch
import torch.nn.functional as F
from helpers import TINY_RUN, TINY_SFT, assert_same_curve, call, metrics, random_model, write_rows

from common import hf
from common.chat import chat
from common.chat.conversations import Conversation
from common.console import UserError
from common.objective import soft_loss

CPU = torch.device("cpu")


@pytest.fixture
def train(tmp_path, text_file):
    def run(*configs, name="run", **changes):
        call("pretrain", *configs, **TINY_RUN | {"data": text_file, "out_dir": tmp_path / name} | changes)
        return tmp_path / name

    return run


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_the_soft_loss_and_its_gradient_are_trls_forward_kl_times_the_squared_temperature():
    from trl.experimental.gkd import GKDTrainer

    student, teacher = torch.randn(2, 3, 11, requires_grad=True), torch.randn(2, 3, 11)
    ours = soft_loss(student, teacher, 2.5).sum()
    theirs = 2.5**2 * GKDTrainer.generalized_jsd_loss(student, teacher, beta=0, temperature=2.5, reduction="sum")
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, student)) for loss in (ours, theirs)))


def test_the_first_loss_with_a_teacher_and_a_weighted_end_token_by_hand(tmp_path, chat_run, base_run):
    turns = [{"role": "user", "content": "us"}, {"role": "assistant", "content": "a cat sees"}]
    settings = {"teacher": base_run, "kd_coef": 0.3, "kd_temperature": 2, "token_weights": {"<|im_end|>": 5}}
    data = write_rows(tmp_path / "one.jsonl", [turns])
    call("sft", **TINY_SFT | settings | {"max_steps": 1}, init_from=chat_run, data=data, out_dir=tmp_path / "run")

    (student, tokenizer), (teacher, _) = hf.load(str(chat_run), CPU), hf.load(str(base_run), CPU)
    prompt = chat.Chat(tokenizer).prompt(Conversation(turns[:1]))
    reply = torch.tensor([*tokenizer.encode("a cat sees"), tokenizer.eos_id])
    mine, theirs = (
        model(torch.tensor([prompt + reply.tolist()]))[0, len(prompt) - 1 : -1] for model in (student, teacher)
    )
    p, q = (theirs / 2).softmax(dim=-1), (mine / 2).softmax(dim=-1)
    losses = 0.7 * F.cross_entropy(mine, reply, reduction="none") + 0.3 * 4 * (p * (p / q).log()).sum(dim=-1)
    expected = (losses[:-1].sum() + 5 * losses[-1]) / (len(reply) - 1 + 5)
    assert metrics(tmp_path / "run", "loss") == pytest.approx([expected.item()], rel=1e-4)


def test_a_function_teaches_as_its_model_folder_does_in_any_micro_batches(train, base_run, tmp_path, monkeypatch):
    config = tmp_path / "teach.py"
    config.write_text(
        f"import torch\nfrom common import hf\nteacher = hf.load({str(base_run)!r}, torch.device('cpu'))[0]\n"
    )
    weights = {"token_weights": {".": 3}}
    by_folder = train(name="folder", teacher=base_run, **weights)
    monkeypatch.setattr("model.CHUNK_LOGITS", 300 * 20)
    assert_same_curve(train(config, tokenizer=base_run, micro_batch_size=4, **weights), by_folder)


def test_a_student_learns_from_the_soft_loss_alone(train, base_run):
    scores = metrics(train(teacher=base_run, kd_coef=1, max_steps=40, eval_every=0, save_every=0), "val_loss")
    assert scores[-1] < 1.5 * metrics(base_run, "val_loss")[-1]


def test_another_vocabulary_is_refused(train, base_run, tmp_path, bpe):
    (tmp_path / "other").mkdir()
    other = chat.for_training(bpe).tokenizer
    other.backend.add_tokens(["<new>"])
    hf.save(tmp_path / "other", random_model(vocab_size=301), other)
    with pytest.raises(UserError, match="the teacher's vocabulary.*other.*is not the student's"):
        train(init_from=base_run, teacher=tmp_path / "other")
    (tmp_path / "wide.py").write_text("import torch\ndef teacher(ids):\n    return torch.zeros(*ids.shape, 999)\n")
    with pytest.raises(UserError, match=r"shape \[6, 32, 999\].*needs \[6, 32, 300\]"):
        train(tmp_path / "wide.py")


def test_a_weight_needs_a_single_token(train):
    with pytest.raises(UserError, match="'</think>' is . tokens"):
        train(token_weights={"</think>": 2})
