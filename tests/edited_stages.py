"""Run inside an edited copy of the code: every stage, with packing and the cache and without, which must agree."""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import pytest
import torch
from helpers import TINY_RUN, TINY_SFT, assert_same_curve, call, crash_at, metrics, weights_bytes

import pretrain
from common import hf, model_check
from common.console import UserError
from common.parallel import World
from common.sampling import complete
from common.settings import SamplingSettings

WAYS = [model_check.PACKING, model_check.CACHE]


@contextlib.contextmanager
def without_shortcuts():
    with mock.patch.object(model_check, "check", lambda config, world, *_, **__: world.switched_off.update(WAYS)):
        yield


def fast_and_plain(script, **settings):
    call(script, **settings, out_dir=script)
    with without_shortcuts():
        call(script, **settings, out_dir=f"plain-{script}")
    assert_same_curve(Path(script), Path(f"plain-{script}"))


def resumes(**settings):
    call("pretrain", **settings, out_dir="pretrain")
    with crash_at(pretrain, 7):
        call("pretrain", **settings, out_dir="broken")
    call("pretrain", **settings, out_dir="broken")
    assert weights_bytes(Path("broken")) == weights_bytes(Path("pretrain"))
    for name in set(metrics(Path("pretrain"))[-1]) - {"seconds", "tokens_per_second"}:
        assert metrics(Path("broken"), name) == metrics(Path("pretrain"), name), name


@torch.no_grad()
def samples_as_the_plain_model(folder):
    cpu = torch.device("cpu")
    (plain, tokenizer), (fast, _) = hf.load(folder, cpu), hf.load(folder, cpu)
    model_check.speed_up(fast, World(cpu))
    tokenizer.stop_ids = set()
    prompts = [tokenizer.encode(text) for text in ("us", "a dog sees the sea!\nthe cat likes a bird.\nmy café owner")]
    cfg = SamplingSettings(temperature=0, max_new_tokens=10)
    with mock.patch("common.sampling.pick", side_effect=lambda logits, *_: logits.argmax(dim=1)) as pick:
        completions = complete(fast, tokenizer, prompts, cfg, torch.Generator())
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        expected = plain(torch.tensor([prompt + completion.ids[:-1]]))[0, len(prompt) - 1 :]
        actual = torch.stack([one.args[0][row] for one in pick.call_args_list])
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def main(edits_model, is_qwen3, settings, text, chats, pairs):
    torch.set_num_threads(1)
    run = TINY_RUN | settings | {"data": text}
    resumes(**run)
    if not edits_model:
        return
    tuning = TINY_SFT | {"max_steps": 3}
    fast_and_plain("sft", **tuning, init_from="pretrain", data=chats)
    fast_and_plain("dpo", **tuning, init_from="sft", data=pairs)
    samples_as_the_plain_model("dpo")
    with contextlib.nullcontext() if is_qwen3 else pytest.raises(UserError, match="is no plain Llama or Qwen model"):
        call("export", init_from="dpo", out="model.gguf")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
