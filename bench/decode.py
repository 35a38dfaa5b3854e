"""Greedy decoding beside transformers.generate, and beside a step's matmuls alone, in turn.

python bench/decode.py
python bench/decode.py --model HuggingFaceTB/SmolLM2-135M-Instruct --prompts alpaca-instructions.json
"""

import argparse
import itertools
import time

import torch
import transformers
from paired import machine, spread
from torch.nn.utils.rnn import pad_sequence

from common import hf, model_check, parallel
from common.chat import chat
from common.chat.conversations import Conversation, FieldSettings, parse_prompt
from common.inference.loaded import Loaded
from common.sampling import generate
from common.settings import DeviceSettings, FileSettings, SamplingSettings
from common.tables.rows import rows_for


@torch.inference_mode()
def matmuls_alone(model: torch.nn.Module, batch: int, steps: int = 8) -> float:
    """The seconds of one step's products with the weights, by our own kernel or PyTorch's, whichever is faster."""
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    work, times = [(layer, torch.randn(batch, 1, layer.in_features)) for layer in layers], []
    for forward in (type(layers[0]).forward, torch.nn.Linear.forward):
        start = time.perf_counter()
        for layer, x in work * steps:
            forward(layer, x)
        times.append((time.perf_counter() - start) / steps)
    return min(times)


def batch_of_chats(args: argparse.Namespace) -> None:
    """Real prompts of different lengths, whose replies stop where the model ends them."""
    rows = itertools.islice(rows_for(FileSettings(), args.prompts), 64)
    asked = [parse_prompt(row, FieldSettings()).messages for row in rows]
    ours = Loaded(args.model, "cpu", "float32", None)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    chat_format = chat.format_of(ours.tokenizer)
    ids = [torch.tensor(chat_format.prompt(Conversation(turns))) for turns in asked]
    inputs, mask = (pad_sequence(x, True, padding_side="left") for x in (ids, list(map(torch.ones_like, ids))))
    stops, ratios = list(ours.tokenizer.stop_ids), []
    print(f"{machine()}, float32, transformers {transformers.__version__}, up to {args.tokens} new tokens")
    for _ in range(args.rounds):
        start = time.perf_counter()
        texts = ours.generate(asked, temperature=0, max_new_tokens=args.tokens)
        middle = time.perf_counter()
        written = theirs.generate(inputs, attention_mask=mask, max_new_tokens=args.tokens, do_sample=False)
        ratios.append((time.perf_counter() - middle) / (middle - start))
    replies = (itertools.takewhile(lambda id: id not in stops, row) for row in written[:, inputs.size(1) :].tolist())
    same = sum(text == ours.tokenizer.decode(reply) for text, reply in zip(texts, replies, strict=True))
    print(f"{len(asked)} prompts: {spread(ratios)} times as fast, {same} texts the same")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", help="a chat file, whose first 64 prompts are answered in one batch")
    args = parser.parse_args()
    if args.prompts:
        batch_of_chats(args)
        return
    with parallel.start(DeviceSettings(device="cpu", dtype="float32")) as world:
        model, tokenizer = hf.load(args.model, world.device)
        model_check.speed_up(model, world)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        tokenizer.stop_ids, theirs.generation_config.eos_token_id = set(), None  # both write every token
        print(f"{machine()}, float32, transformers {transformers.__version__}, {args.tokens} new tokens")
        for batch in (1, 16):
            prompts = [tokenizer.encode(f"In the year {1900 + 7 * row}, the") for row in range(batch)]
            ratios, overheads = [], []
            for tokens in [2] + [args.tokens] * args.rounds:  # the first round warms up
                start = time.perf_counter()
                cfg = SamplingSettings(temperature=0, max_new_tokens=tokens)
                steps = generate(model, tokenizer, prompts, cfg, torch.Generator())
                first, prefilled = next(steps), time.perf_counter()
                ours = torch.tensor([first, *steps]).T
                middle = time.perf_counter()
                inputs = torch.tensor(prompts)
                written = theirs.generate(
                    inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=tokens, do_sample=False
                )
                ratios.append((time.perf_counter() - middle) / (middle - start))
                overheads.append((middle - prefilled) / (tokens - 1) / matmuls_alone(model, batch))
            same = (ours == written[:, -tokens:]).all(dim=1).sum()
            speed = batch * tokens / (middle - start)
            print(f"batch {batch}: {spread(ratios[1:])} times as fast, {speed:.0f} tokens/s, {same} texts the same")
            print(f"  a step takes {spread(overheads[1:])} times its matmuls' time")


if __name__ == "__main__":
    main()
