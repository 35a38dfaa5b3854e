"""What SmolLM2-135M learns from sft.py and from continued pretraining, judged on held-out data.

python bench/smollm2.py sft alpaca-instructions.json
python bench/smollm2.py continue shakespeare.txt novel.txt [--model openai-community/gpt2]
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch
from paired import machine, timed

from common import hf
from common.chat import chat
from common.chat.conversations import Conversation, FieldSettings, parse
from common.sampling import complete
from common.settings import FileSettings, SamplingSettings
from common.tables.rows import rows_for

BASE = "HuggingFaceTB/SmolLM2-135M"


def fine_tune(data: Path, scratch: Path, flags: list[str]) -> None:
    chats = [parse(row, FieldSettings()).messages for row in rows_for(FileSettings(), str(data))]
    random.Random(0).shuffle(chats)
    held_out, questions = chats[:64], [messages[0] for messages in chats[:64]]
    train = [messages for messages in chats if messages[0] not in questions]
    (scratch / "train.json").write_text(json.dumps(train))
    flags = [f"--data={scratch / 'train.json'}", f"--out_dir={scratch / 'run'}", "--val_fraction=0", *flags]
    seconds, _ = timed("sft.py", "config/sft_smollm2.py", *flags)

    model, tokenizer = hf.load(str(scratch / "run"), torch.device("cpu"))
    chat_format, greedy = chat.Chat(tokenizer), SamplingSettings(temperature=0, max_new_tokens=128)
    prompts = [chat_format.prompt(Conversation(messages[:-1])) for messages in held_out]
    replies = complete(model, tokenizer, prompts, greedy, torch.Generator())
    for question, reply in zip(questions[:12], replies, strict=False):
        print(f"{question['content']!r} -> {reply.text!r}")
    stopped = sum(reply.stopped and bool(reply.text.strip()) for reply in replies)
    print(f"trained in {seconds:.0f} s; answers and stops within 128 tokens on {stopped} of {len(replies)}")


def continue_pretraining(texts: list[Path], scratch: Path, flags: list[str], base: str = BASE) -> None:
    data, val_data, before = [], [], []
    for number, path in enumerate(texts):
        text = path.read_text(encoding="utf-8-sig")
        cut = int(0.9 * len(text))
        data.append(str(scratch / f"{number}-{path.name}"))
        val_data.append(str(scratch / f"{number}-val-{path.name}"))
        Path(data[-1]).write_text(text[:cut], encoding="utf-8")
        Path(val_data[-1]).write_text(text[cut : cut + 12_000], encoding="utf-8")
        output = timed("eval.py", f"--init_from={base}", f"--data={val_data[-1]}", "--seq_len=256")[1]
        before.append(json.loads(output.splitlines()[-1])["loss"])
    flags = [f"--data={data}", f"--val_data={val_data}", f"--data_weights={[1] * len(data)}", *flags]
    short = ["--seq_len=256", "--batch_size=4", "--max_steps=16", f"--out_dir={scratch / 'run'}"]
    seconds, output = timed("pretrain.py", "config/continue.py", f"--init_from={base}", *short, *flags)
    first = next(line for line in output.splitlines() if line.startswith("before training"))
    last = json.loads((scratch / "run/metrics.jsonl").read_text().splitlines()[-1])
    for path, name, loss in zip(texts, data, before, strict=True):
        start = first.partition(f"val_loss/{name} ")[2].split()[0]
        print(f"{path.name}: eval.py {loss:.4f}, before training {start}, after {last[f'val_loss/{name}']:.4f}")
    print(f"{last['step']} steps in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["sft", "continue"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", default=BASE, help="the one that goes on pretraining")
    args, flags = parser.parse_known_args()  # other flags go to the training script
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        if args.stage == "sft":
            fine_tune(args.files[0], Path(scratch), flags)
        else:
            continue_pretraining(args.files, Path(scratch), flags, args.model)


if __name__ == "__main__":
    main()
