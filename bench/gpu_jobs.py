"""The jobs of bench/gpu.py, and the process that runs them: a JSON line in for each, and a JSON line out."""

import argparse
import functools
import gc
import importlib
import importlib.metadata
import io
import itertools
import json
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import gpu_race
import torch
import torch.distributed as dist
from paired import ROOT, machine
from peak import matmul_peak

from common import cli, devices, files, hf, model_check, parallel, run, stdlib
from common.memory import GB, RUNTIME
from common.sampling import complete, generate
from common.settings import DeviceSettings, RunSettings, SamplingSettings
from common.tokenizer import Tokenizer
from model import ModelConfig

Result = dict[str, Any]
# The largest error in a loss, as a fraction of it. Rounding stays well below; a step that does not learn lands above.
TOLERANCE = 0.01
SHAPE: dict[str, Any] = {"dim": 64, "n_layer": 2, "n_head": 2, "hidden_dim": 128}
PYTHON = [sys.executable]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"]
SMOLLM2: dict[str, Any] = {"dim": 576, "n_layer": 30, "n_head": 9, "n_kv_head": 3, "hidden_dim": 1536}
QUIET = {"log_every": 1, "eval_every": 0, "save_every": 0, "check_disk": False}
PROMPTS = ["def", "import os\nimport", "class Reader:\n    def read(self", "    return"]  # unequal, so they are padded


class Skip(Exception):
    """This machine lacks what the job needs."""


class Enough(Exception):
    """Ends a timed run before it writes gigabytes that nobody will read."""


def verdict(passed: bool, text: str) -> Result:
    return {"status": "ok" if passed else "FAILED", "text": text}


def call(script: str, *configs: str, **values: Any) -> str:
    """Run a script in this process, and return its stdout."""
    module = importlib.import_module(script)
    functions = {name: value for name, value in values.items() if callable(value)}
    flags = [f"--{name}={value}" for name, value in values.items() if name not in functions]
    cfg = cli.read(module.Settings, [*configs, *flags])
    cfg = cfg.updated(**functions)  # a command line cannot give these
    torch.set_float32_matmul_precision("highest")  # an earlier run in half precision has lowered it
    output = _Tee()
    with redirect_stdout(output), suppress(Enough):
        if isinstance(cfg, RunSettings):
            run.start(module.main, cfg)
        else:
            module.main(cfg)
    return output.getvalue()


class _Tee(io.StringIO):
    def write(self, text: str) -> int:
        sys.stderr.write(text)
        return super().write(text)


def curves(folder: Path) -> dict[str, list[float]]:
    """Each metric of a run, at the steps that logged it."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    metrics: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            metrics.setdefault(name, []).append(math.nan if value is None else value)
    return metrics


def error(values: list[float], expected: list[float]) -> float:
    """The largest difference, as a fraction of the largest expected value."""
    if not all(map(math.isfinite, values)):
        return math.inf
    return max(abs(a - b) for a, b in zip(values, expected, strict=True)) / max(map(abs, expected))


@contextmanager
def low_loss_scale() -> Iterator[None]:
    """float16 skips its first steps until the loss scale has fallen, which would shift a curve this short."""
    start_low = functools.partialmethod(torch.amp.GradScaler.__init__, init_scale=256.0)
    with mock.patch.object(torch.amp.GradScaler, "__init__", start_low):
        yield


class Jobs:
    """Its public methods are the jobs. What they share is kept on disk, since a failure may end the process."""

    def __init__(self, device: str, scratch: Path) -> None:
        self.asked, self.scratch = device, scratch
        self.device = devices.choose_device(device)
        self.tiny = self.device.type == "cpu"
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)

    def _versions(self) -> str:
        parts = [platform.platform(), f"Python {platform.python_version()}", machine()]
        for name in ("numpy", "tokenizers", "triton", "transformers"):
            with suppress(importlib.metadata.PackageNotFoundError):
                parts.append(f"{name} {importlib.metadata.version(name)}")
        parts.append(f"CUDA {torch.version.cuda or 'not built in'}")
        parts.append(f"driver {_ask('nvidia-smi', '--query-gpu=driver_version', '--format=csv,noheader')}")
        parts.append(f"flatlm {_ask('git', 'describe', '--always', '--dirty', '--exclude=*')}")
        return ", ".join(parts)

    def hardware(self) -> Result:
        if self.tiny and self.asked == "auto":
            advice = "PyTorch finds no GPU: see the page on installing. --device cpu tries this out"
            return verdict(False, f"{advice}. {self._versions()}")
        parts = ["the CPU, so every model is tiny and no speed means anything" if self.tiny else self.device.type]
        if self.device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(self.device)
            parts = [torch.cuda.get_device_name(self.device), f"compute capability {major}.{minor}"]
            parts.append(f"{torch.cuda.get_device_properties(self.device).total_memory / GB:.1f} GB")
            parts.append(f"flash attention built in: {torch.backends.cuda.is_flash_attention_available()}")
        elif self.device.type == "mps":
            parts.append(f"{torch.mps.recommended_max_memory() / GB:.1f} GB usable")
        dtype = devices.choose_dtype("auto", self.device)
        peak = matmul_peak(self.device, dtype)
        files.write_json(self.scratch / "peak.json", peak)
        parts.append(f"matmuls reach {peak / 1e12:.3g} TFLOP/s in {_name(dtype)}")
        dtypes = ["float16", "float32"]
        if self.tiny:  # a CPU emulates the others, many times slower
            dtypes = [_name(dtype)]
        elif devices.has_bfloat16(self.device):
            dtypes.insert(0, "bfloat16")
        else:
            parts.append("bfloat16 is left out, as flatlm does not count it as native here")
        return verdict(True, ", ".join([*parts, self._versions()])) | {"dtypes": dtypes}

    # Inputs

    def _text(self) -> Path:
        path = self.scratch / "text.txt"
        if not path.exists():
            texts = (Path(name).read_text(encoding="utf-8", errors="replace") for name in stdlib.source_files()[:40])
            files.write_text(path, "\n".join(texts)[:200_000])
        return path

    def _rows(self, kind: str) -> Path:
        path = self.scratch / f"{kind}.jsonl"
        if not path.exists():
            rows = stdlib.docstring_pairs() if kind == "pairs" else stdlib.docstring_chats()
            files.write_rows(path, itertools.islice(rows, 64))
        return path

    def _tokens(self, vocab_size: int) -> Path:
        """Token files with a vocabulary of this size. Speed depends on that, and not on what the tokens say."""
        folder = self.scratch / f"tokens-{vocab_size}"
        if not folder.exists():
            with files.new_folder(folder) as draft:
                call("prepare_data", data=self._text(), out_dir=draft, vocab_size=400, val_fraction=0.05)
                gpu_race.pad_vocabulary(draft, vocab_size)
        return folder

    def _smollm2(self) -> Path:
        """An untrained model of SmolLM2-135M's shape."""
        folder = self.scratch / "smollm2"
        if not folder.exists():
            shape, vocab_size = (SHAPE, 512) if self.tiny else (SMOLLM2, 49152)
            config = ModelConfig(**shape, vocab_size=vocab_size, seq_len=2048, tie_embeddings=True, qk_norm=False)
            tokenizer = Tokenizer.load(str(self._tokens(512)))
            with files.new_folder(folder) as draft:
                hf.save(draft, config.build(), tokenizer)
        return folder

    def _sensitive_model(self) -> Path:
        """Large random weights. A tiny trained model would write the same whatever its cache held."""
        folder = self.scratch / "sensitive"
        if not folder.exists():
            tokenizer = Tokenizer.load(str(self._tokens(512)))
            torch.manual_seed(0)
            model = ModelConfig(**SHAPE, n_kv_head=1, vocab_size=tokenizer.size, seq_len=64).build()
            for parameter in model.parameters():
                if parameter.ndim == 2:
                    torch.nn.init.normal_(parameter, std=0.2)
            with files.new_folder(folder) as draft:
                hf.save(draft, model, tokenizer)
        return folder

    def _reward(self) -> str:
        """A config file. Its reward varies little from sample to sample, so that two devices' means can be compared."""
        path = self.scratch / "reward.py"
        reward = "[len(set(text)) / 10 for text in completions]"
        files.write_text(path, f"def reward(prompts, completions, **columns):\n    return {reward}\n")
        return str(path)

    # What users run, as they run it: each command is a process of its own

    def _command(self, *words: str, **values: Any) -> subprocess.Popen:
        values["device"] = self.asked
        if self.tiny:
            values["threads"] = 1
        flags = [f"--{name}={value}" for name, value in values.items()]
        return subprocess.Popen([*PYTHON, *words, *flags], cwd=ROOT, stdin=subprocess.DEVNULL)

    def _finish(self, *words: str, **values: Any) -> None:
        if status := self._command(*words, **values).wait():
            raise RuntimeError(f"{' '.join(words)} ended with status {status}")

    def _small(self, name: str) -> dict[str, Any]:
        """The flags for config/small.py, which a GPU runs as it is."""
        values: dict[str, Any] = {"out_dir": self.scratch / name}
        if self.tiny:
            values |= {"data": self._text(), "vocab_size": 400, "batch_size": 2, "max_steps": 40, "max_new_tokens": 4}
            values |= dict.fromkeys(["log_every", "eval_every", "save_every"], 10)
        return values

    def small(self) -> Result:
        launcher = [] if sys.platform == "win32" else TORCHRUN  # torchrun cannot start on Windows
        self._finish(*launcher, "pretrain.py", "config/small.py", **self._small("small"))
        return _progress(curves(self.scratch / "small"), "val_loss")

    def auto(self) -> Result:
        seconds = 1 if self.tiny else 30
        values = {"out_dir": self.scratch / "auto", "max_minutes": seconds / 60}
        self._finish("pretrain.py", "config/auto.py", **values | ({"data": self._text()} if self.tiny else {}))
        metrics = curves(self.scratch / "auto")
        shape = files.read_json(self.scratch / "auto/config.json")
        taken, bpb = metrics["seconds"][-1], metrics["val_bpb"][-1]
        text = f"{shape['num_hidden_layers']} layers of width {shape['hidden_size']}, {metrics['step'][-1]} steps"
        in_time = self.tiny or taken <= 1.1 * seconds
        return verdict(in_time and math.isfinite(bpb), f"{text} in {taken:.1f} of {seconds} s, val_bpb {bpb:.3f}")

    def resume(self) -> Result:
        folder, values = self.scratch / "resumed", self._small("resumed")
        process = self._command("pretrain.py", "config/small.py", **values)
        while process.poll() is None and not any(folder.glob("checkpoints/step-??????")):
            time.sleep(0.01)
        process.kill()
        process.wait()
        self._finish("pretrain.py", "config/small.py", **values)
        if not (steps := re.findall(r"resuming from .*step-0*(\d+)", (folder / "log.txt").read_text("utf-8"))):
            return verdict(False, "the second command did not resume from a checkpoint")
        got, expected = curves(folder), curves(self.scratch / "small")
        loss = error(got["val_loss"][-1:], expected["val_loss"][-1:])
        text = f"resumed at step {steps[0]}, val_loss off by {loss:.2%} from the run that was not killed"
        return verdict(got["step"] == expected["step"] and loss <= TOLERANCE, text)

    def lora(self) -> Result:
        folder = self.scratch / "lora"
        values = {"init_from": self._smollm2(), "data": self._rows("chats"), "lora_rank": 16, "out_dir": folder}
        self._finish("sft.py", "config/sft_smollm2.py", **values, val_fraction=0.1, max_new_tokens=8)
        self._finish("generate.py", init_from=folder, prompt="Why?", max_new_tokens=8)
        return _progress(curves(folder), "loss")  # so few rows may be learnt by heart

    # Stages

    def _train(self, name: str, folder: Path, **changes: Any) -> None:
        values: dict[str, Any] = QUIET | {"batch_size": 8, "max_steps": 8, "warmup_steps": 1, "compile": False}
        values |= {"max_new_tokens": 8, "sample_prompts": ["def"], "out_dir": folder, "overwrite": True}
        configs = []
        if name in ("pretraining", "MoE", "distillation"):
            script = "pretrain"
            values |= SHAPE | {"n_kv_head": 1, "seq_len": 64, "val_tokens": 1000}
            values |= dict.fromkeys(["data", "tokenizer"], self._tokens(512))
            if name == "pretraining":  # the others start from it, or learn from it
                values["max_steps"] = 16
            elif name == "MoE":
                values |= {"n_experts": 4, "experts_per_token": 2}
            else:
                values |= {"teacher": self._reference("pretraining"), "kd_coef": 0.5}
        elif name in ("SFT", "LoRA"):
            script = "sft"
            values |= {"init_from": self._reference("pretraining"), "data": self._rows("chats"), "val_fraction": 0.1}
            values |= {"lora_rank": 8, "lr": 0.01} if name == "LoRA" else {"lr": 0.003}
        elif name == "DPO":
            script = "dpo"
            values |= {"init_from": self._reference("SFT"), "data": self._rows("pairs"), "val_fraction": 0.1}
            values |= {"batch_size": 4, "lr": 3e-4}
        elif name in ("GRPO", "PPO"):
            script, configs = name.lower(), [self._reward()]
            values |= {"init_from": self._reference("pretraining"), "data": self._rows("chats"), "val_fraction": 0.1}
            values |= {"max_steps": 3, "kl_coef": 0.01, "batch_size": 8 if name == "GRPO" else 48}
        else:
            script = "seq2seq"  # without validation, which would need sacrebleu
            values |= SHAPE | {"data": self._rows("chats"), "vocab_size": 400, "seq_len": 32, "val_fraction": 0}
            values["dropout"] = 0  # each device has its own random numbers
        with low_loss_scale():
            call(script, *configs, **values | changes)

    def _reference(self, name: str) -> Path:
        """The folder of this stage's run on the CPU."""
        folder = self.scratch / f"{name}-cpu"
        done = self.scratch / f"{name}-cpu.done"
        if not done.exists():
            self._train(name, folder, device="cpu", dtype="float32")
            done.touch()
        return folder

    def stage(self, name: str, dtype: str, **changes: Any) -> Result:
        expected = curves(self._reference(name))
        folder = self.scratch / f"run-{time.time_ns()}"
        self._train(name, folder, device=self.device, dtype=dtype, **changes)
        got = curves(folder)
        if name in ("GRPO", "PPO"):  # each device samples other completions, so only their means can agree
            limits = {"entropy": 0.1, "reward": 0.2, "grad_norm": 0.5}
            errors = {key: error([statistics.fmean(got[key])], [statistics.fmean(expected[key])]) for key in limits}
            text = ", ".join(f"mean {key} off by {value:.1%}" for key, value in errors.items())
            kl = got["kl"][0]  # before the first update, the policy is the reference model
            passed = abs(kl) < 0.01 and all(errors[key] <= limit for key, limit in limits.items())
            return verdict(passed, f"{text}, first KL {kl:.1g}")
        loss = error(got["loss"], expected["loss"])
        norm = error(got["grad_norm"][:1], expected["grad_norm"][:1])  # the optimizers would hide a wrong scale
        text = f"loss {got['loss'][0]:.3f} to {got['loss'][-1]:.3f}, off by up to {loss:.2%}"
        # DPO's loss is a difference of sums over whole replies, in which rounding counts for more.
        tolerance = TOLERANCE * (3 if name == "DPO" else 1)
        return verdict(loss <= tolerance and norm <= 0.1, f"{text}, first gradient norm off by {norm:.2%}")

    def _need_compiler(self) -> None:
        if problem := devices.compiler_problem(self.device):
            raise Skip(f"torch.compile does not work here: {problem}")

    def compiled(self, cuda_graphs: bool) -> Result:
        self._need_compiler()
        torch.compiler.reset()  # or an earlier job's shapes would make this one's dynamic
        return self.stage("pretraining", "auto", compile=True, cuda_graphs=cuda_graphs)

    @contextmanager
    def _loaded(self, folder: Path, dtype: str) -> Iterator[tuple[Any, Tokenizer, torch.Generator]]:
        """A model as generate.py runs it, which writes on past its end token."""
        cfg = cli.read(DeviceSettings, [f"--device={self.device}", f"--dtype={dtype}"])
        with parallel.start(cfg) as world:
            model, tokenizer = hf.load(str(folder), world.device, world.dtype)
            model_check.speed_up(model, world)
            tokenizer.stop_ids = set()
            with world.autocast():
                yield model, tokenizer, torch.Generator(world.device)

    @torch.no_grad()
    def _shortfall(self, folder: Path, prompt: list[int], written: list[int]) -> float:
        """By how many nats a written token misses the CPU's likeliest. A near tie may go either way."""
        model, _ = hf.load(str(folder), torch.device("cpu"))
        logits = model(torch.tensor([prompt + written[:-1]]))[0, len(prompt) - 1 :]  # (T, V)
        return (logits.amax(dim=1) - logits[range(len(written)), written]).max().item()

    def generation(self, dtype: str) -> Result:
        folder = self._sensitive_model()
        with self._loaded(folder, dtype) as (model, tokenizer, generator):
            prompts = [tokenizer.encode(text) for text in PROMPTS]
            greedy = SamplingSettings(temperature=0, max_new_tokens=24)
            written = complete(model, tokenizer, prompts, greedy, generator)
        worst = max(self._shortfall(folder, prompt, one.ids) for prompt, one in zip(prompts, written, strict=True))
        sampling = {"max_new_tokens": 8, "top_p": 0.9, "repetition_penalty": 1.1, "num_samples": 2}
        call("generate", init_from=self._reference("SFT"), prompt="Why?", device=self.device, dtype=dtype, **sampling)
        call("generate", init_from=self._reference("T5"), prompt="Why?", device=self.device, dtype=dtype, num_beams=2)
        return verdict(worst <= 0.25, f"every greedy token is within {worst:.3f} nats of the CPU's choice")

    def _loss_error(self, dtype: str, **values: Any) -> float:
        expected, got = (
            json.loads(call("eval", **values, device=device, dtype=kind).splitlines()[-1])["loss"]
            for device, kind in (("cpu", "float32"), (self.device, dtype))
        )
        return error([got], [expected])

    def evaluation(self, dtype: str) -> Result:
        text = self._loss_error(dtype, init_from=self._reference("pretraining"))
        chat = self._loss_error(dtype, init_from=self._reference("SFT"), data=self._rows("chats"), task="chat")
        return verdict(max(text, chat) <= TOLERANCE, f"loss off by {text:.2%} on text, {chat:.2%} on chats")

    # Sharding

    def _need_nccl(self) -> None:
        if self.device.type != "cuda":
            raise Skip("NCCL is for NVIDIA GPUs")
        if not (dist.is_available() and dist.is_nccl_available()):
            raise Skip("this build of PyTorch has no NCCL, as none for Windows has")

    def nccl(self) -> Result:
        self._need_nccl()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        values = torch.arange(4.0, device=self.device)
        gathered = torch.zeros_like(values)
        dist.all_reduce(values)
        dist.all_gather([gathered], values)
        right = gathered.tolist() == [0, 1, 2, 3]
        dist.destroy_process_group()
        return verdict(right, f"all-reduce and all-gather, NCCL {torch.cuda.nccl.version()}")

    def sharded(self, name: str, frugal: bool) -> Result:
        if not self.tiny:  # a CPU shards through gloo
            self._need_nccl()
        return self.stage(name, "auto", zero_stage=3, offload=frugal, activation_checkpointing=frugal)

    # Speed and memory

    def decoding(self, batch: int) -> Result:
        with self._loaded(self._smollm2(), "auto") as (model, tokenizer, generator):
            prompts = [list(range(row, row + 32)) for row in range(batch)]
            greedy = SamplingSettings(temperature=0, max_new_tokens=96)
            # Each step brings its tokens to the host, and so has ended when the clock is read.
            clock = [time.perf_counter() for _ in generate(model, tokenizer, prompts, greedy, generator)]
        steps = [end - start for start, end in itertools.pairwise(clock[8:])]  # the first ones warm up
        speed = batch * len(steps) / sum(steps)
        pace = f"median step {1000 * statistics.median(steps):.1f} ms, slowest {1000 * max(steps):.1f} ms"
        return verdict(True, f"{speed:,.0f} tokens/s, {pace}")

    def _time(self, script: str, *configs: str, **values: Any) -> tuple[dict[str, list[float]], Result]:
        """Train for a few steps. Returns the metrics, and how the memory compares with the plan."""
        clock: list[float] = []
        held = [0]

        def after_step(row: dict[str, float]) -> None:
            clock.append(time.perf_counter())
            if self.device.type == "mps":  # it keeps no peak, but its cache still holds what the step freed
                held.append(torch.mps.driver_allocated_memory())
            if len(clock) >= 10 or (len(clock) >= 3 and clock[-1] - clock[0] > 8):
                raise Enough

        folder = self.scratch / f"run-{time.time_ns()}"
        values |= QUIET | {"max_steps": 1000, "out_dir": folder, "device": self.device, "report": after_step}
        printed = call(script, *configs, **values, peak_tflops=1)  # against that peak, the logged MFU is TFLOP/s
        planned = GB * float(re.findall(r"^memory: +([\d.]+) GB", printed, flags=re.MULTILINE)[-1])
        text, fits = f"memory planned {planned / GB:.2f} GB", True
        if self.device.type == "cuda":
            runtime = RUNTIME["cuda"]
            allocated = torch.cuda.max_memory_allocated(self.device)
            text += f", or {(planned - runtime) / GB:.2f} without the driver's context; measured {allocated / GB:.2f}"
            reserved = torch.cuda.max_memory_reserved(self.device)
            text += f", {reserved / GB:.2f} reserved"
            fits = allocated + runtime <= 1.15 * planned
        elif self.device.type == "mps":
            text += f", measured {max(held) / GB:.2f} with the allocator's cache"
        elif sys.platform == "linux":
            resident = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
            text += "".join(f", measured {1024 * int(size) / GB:.2f}" for size in resident)
        metrics = curves(folder)
        if not all(map(math.isfinite, metrics["loss"])):
            return metrics, verdict(False, f"{text}; the loss is not finite")
        return metrics, verdict(fits, text if fits else f"{text}: the plan is over 15% too low")

    def recipe(self, config: str, compiled: bool) -> Result:
        if compiled:
            self._need_compiler()
        recipe = cli.read(importlib.import_module("pretrain").Settings, [config, f"--data={self._text()}"])
        matmuls = files.read_json(self.scratch / "peak.json")
        # A step of the recipe would take a laptop minutes. A token of these models costs under a GFLOP.
        windows = max(4, matmuls / 1e9 / recipe.seq_len)
        batch_size = min(recipe.batch_size, 2 ** int(math.log2(windows)))
        vocab_size = gpu_race.VOCAB_SIZE if recipe.tokenizer == "gpt2" else recipe.vocab_size
        values: dict[str, Any] = {"batch_size": batch_size, "micro_batch_size": None, "compile": compiled}
        if self.tiny:
            vocab_size = 512
            values |= SHAPE | {"n_kv_head": 1, "seq_len": 64}
        tokens = self._tokens(vocab_size)
        metrics, result = self._time("pretrain", config, data=tokens, tokenizer=tokens, sample_prompts=[], **values)
        speed, tflops = (statistics.median(metrics[name][2:]) for name in ("tokens_per_second", "mfu"))
        parts = [f"{speed:,.0f} tokens/s at batch {batch_size}", f"{tflops:.3g} TFLOP/s"]
        if peak := devices.peak_tflops(self.device):
            parts.append(f"MFU {tflops / peak:.1%}")
        parts.append(f"{1e12 * tflops / matmuls:.0%} of the matmul peak")
        parts.append(f"first step {metrics['seconds'][0]:.0f} s")
        return result | {"text": f"{', '.join(parts)}; {result['text']}"}

    def tuning(self, name: str) -> Result:
        values = {"init_from": self._smollm2(), "data": self._rows("chats"), "val_fraction": 0}
        if name == "SFT":
            metrics, result = self._time("sft", batch_size=32, **values)
        else:
            metrics, result = self._time("grpo", self._reward(), batch_size=4, max_new_tokens=32, **values)
        speed = statistics.median(metrics["tokens_per_second"][2:])
        return result | {"text": f"{speed:,.0f} tokens/s; {result['text']}"}

    # The race

    def race_nanogpt(self, flags: dict[str, Any]) -> Result:
        args = argparse.Namespace(**flags | {"device": str(self.device)})
        if not args.text:
            args.text = self.scratch / "library.txt"
            texts = (Path(name).read_text(encoding="utf-8", errors="replace") for name in stdlib.source_files())
            files.write_text(args.text, "\n".join(texts))
        gpu_race.prepare(Path(args.text), self.scratch / "tokens")
        seconds, loss = gpu_race.run_nanogpt(args, self.scratch)
        files.write_json(self.scratch / "nanogpt.json", args.steps * seconds)
        return verdict(math.isfinite(loss), f"steps of {1000 * seconds:.1f} ms, loss {loss:.4f}")

    def race_ours(self, flags: dict[str, Any], steps: int) -> Result:
        args = argparse.Namespace(**flags | {"device": str(self.device)})
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # of the scoring: the run is another process
        seconds, loss, tflops = gpu_race.run_ours(args, self.scratch, steps)
        parts = [f"steps of {1000 * seconds:.1f} ms", f"loss {loss:.4f}"]
        if (theirs := self.scratch / "nanogpt.json").exists():
            parts.append(f"{steps * seconds / files.read_json(theirs):.2f} of nanoGPT's time")
        peak = devices.peak_tflops(self.device)
        parts.append(f"MFU {tflops / peak:.1%}" if peak else f"{tflops:.3g} TFLOP/s")
        return verdict(math.isfinite(loss), ", ".join(parts))


def _progress(metrics: dict[str, list[float]], loss: str) -> Result:
    """A run passes if that loss has fallen."""
    first, *_, last = metrics[loss]
    pace = f"{metrics['seconds'][-1]:.1f} s at {statistics.median(metrics['tokens_per_second']):,.0f} tokens/s"
    return verdict(last < first, f"{loss} {first:.3f} to {last:.3f} in {pace}")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _ask(*command: str) -> str:
    """The first line that a program prints."""
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        options: dict[str, Any] = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "timeout": 10, "check": True}
        return subprocess.run(command, capture_output=True, text=True, **options).stdout.splitlines()[0]
    return "unknown"


def _still_works(device: str) -> bool:
    """After some errors, CUDA refuses all further work in the process."""
    with suppress(Exception):
        torch.ones(1, device=devices.choose_device(device)).item()
        return not (dist.is_available() and dist.is_initialized())
    return False


def main() -> None:
    device, scratch = sys.argv[1:]
    # The replies keep the pipe to themselves: libraries print to the log, also from C.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            result = getattr(Jobs(device, Path(scratch)), name)(*arguments)
        except Skip as reason:
            result = {"status": "skipped", "text": str(reason)}
        except (Exception, SystemExit) as problem:
            traceback.print_exc()
            result = verdict(False, f"{type(problem).__name__}: {problem}") | {"spent": not _still_works(device)}
        gc.collect()
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()
