#!/usr/bin/env bash
# bash run.sh [--name=value ...]    set up .venv, pretrain config/small.py on all visible GPUs, and sample
# bash run.sh test [pytest args]    set up .venv and run the tests
# bash run.sh all [--text=PATH] [--chats=PATH] [--minutes=7] [--out_dir=out/all] [--prompt=TEXT] [--overwrite]
#                                   from text to an exported chat model and a report; run it again to carry on
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)

usage() { sed -n '2,5s/^# //p' "$0"; }

case $(uname -s) in
  MINGW* | MSYS* | CYGWIN*) windows=true ;;
  *) windows=false ;;
esac
torch=torch==2.13.0  # the tested version
torch_index=https://download.pytorch.org/whl

# Prints what a piece of Python prints, without the carriage returns that it adds on Windows.
ask_python() { PYTHONPATH=$root "$python" -c "$@" | tr -d '\r'; }

# Prints the name of a Python that is new enough. On Windows, python3 is often a stub that only advertises the Store;
# on macOS it is often too old.
find_python() {
  local name names=(python3 python py python3.14 python3.13 python3.12 python3.11)
  [ -z "${PYTHON:-}" ] || names=("$PYTHON")
  for name in "${names[@]}"; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1; then
      echo "$name"
      return
    fi
  done
  echo "error: flatlm needs Python 3.11 or later (tried: ${names[*]}). Install one, or set PYTHON to it" >&2
  return 1
}

# Prints the lowest whole number that nvidia-smi gives for a field, or nothing.
lowest_of_gpus() {
  { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null || true; } | tr -d '\r' |
    awk -v scale="$2" '/^[0-9]/ { print int($1 * scale + 0.001) }' | sort -n | sed -n 1p
}

# Prints the CUDA build of PyTorch that suits this machine, or nothing if it has no NVIDIA driver.
# cu130 needs Turing (7.5) or later and driver 580. cu126 has kernels up to Hopper (9.0), and needs driver 525.
cuda_build() {
  local driver capability needed=580 build=cu130
  driver=$(lowest_of_gpus driver_version 1)
  [ -n "$driver" ] || return 0
  capability=$(lowest_of_gpus compute_cap 10)
  capability=${capability:-0}  # old drivers do not tell
  if [ "$capability" -lt 75 ] || { [ "$driver" -lt 580 ] && [ "$capability" -lt 100 ]; }; then
    needed=525
    build=cu126
  fi
  if [ "$driver" -lt "$needed" ]; then
    echo "warning: PyTorch needs NVIDIA driver $needed or later for this GPU, and yours is $driver. Update it" >&2
  fi
  echo "$build"
}

# PyPI's build is CPU-only on Windows, and is cu130 on Linux.
install_torch() {
  local build=$1
  if [ "$build" = cu126 ] || { $windows && [ -n "$build" ]; }; then
    "$python" -m pip install "$torch+$build" --index-url "$torch_index/$build" >&2
  else
    "$python" -m pip install "$torch" >&2
  fi
}

warn_of_cpu_build() {
  local build=$1
  if [ -n "$build" ] && [ "$(ask_python 'import torch; print(torch.version.cuda or torch.version.hip)')" = None ]; then
    echo "warning: there is an NVIDIA driver, but the PyTorch in .venv is built for CPUs only. To use the GPU:" >&2
    printf '  %q -m pip install %s --index-url %s\n' "$python" "$torch+$build" "$torch_index/$build" >&2
  fi
}

# Creates the environment, and installs again only when pyproject.toml has changed.
set_up() {
  local extras=$1 venv=$root/.venv build
  if [ ! -f "$venv/pyvenv.cfg" ]; then
    python=$(find_python)
    "$python" -m venv "$venv"
  fi
  python=$venv/bin/python
  [ -x "$python" ] || python=$venv/Scripts/python.exe
  build=$(cuda_build)
  if ! cmp -s "$root/pyproject.toml" "$venv/installed-$extras"; then
    echo "installing into $venv, which takes a minute or more" >&2
    # A build that you put there yourself stays.
    "$python" -m pip show -q torch 2>/dev/null || install_torch "$build"
    (cd "$root" && "$python" -m pip install -q -e ".[$extras]")
    cp "$root/pyproject.toml" "$venv/installed-$extras"
  fi
  warn_of_cpu_build "$build"
}

# Runs a training script on all visible GPUs.
train() {
  local gpus launcher=()
  gpus=$(ask_python 'import torch; print(torch.cuda.device_count())')
  if [ "$gpus" -gt 1 ] && $windows; then
    # Its rendezvous needs libuv, which PyTorch's Windows builds lack.
    echo "using one of $gpus GPUs, because torchrun cannot start on Windows. See docs/install.md" >&2
  elif [ "$gpus" -gt 1 ]; then
    launcher=(-m torch.distributed.run --standalone --nproc_per_node "$gpus")
  fi
  "$python" ${launcher[@]+"${launcher[@]}"} "$root/$1" "${@:2}"
}

small() {
  set_up parquet
  train pretrain.py config/small.py "$@"
  out=$(ask_python '
import pretrain
from common import cli
cli.launch(lambda cfg: print(cfg.out_dir), pretrain.Settings)' config/small.py "$@")
  "$python" "$root/generate.py" --init_from="$out" --num_samples=2
}

# Prints a number that changes with the weights of the model in a folder, or nothing if it has none.
checksum() { [ ! -f "$1/config.json" ] || cat "$1"/model*.safetensors | cksum | cut -d ' ' -f 1; }

all() {
  local text=() chats=() minutes=7 out=out/all prompt="" overwrite=--overwrite=False argument before
  for argument; do
    case $argument in
      --text=*) text=(--data="${argument#*=}") ;;
      --chats=*) chats=(--data="${argument#*=}") ;;
      --minutes=*) minutes=${argument#*=} ;;
      --out_dir=*) out=${argument#*=} ;;
      --prompt=*) prompt=${argument#*=} ;;
      --overwrite) overwrite=--overwrite ;;
      -h | --help) usage; exit ;;
      *) echo "error: run.sh all does not know '$argument'. bash run.sh --help lists what it takes" >&2; exit 2 ;;
    esac
  done
  out=${out/#\~\//$HOME/}
  set_up parquet,plot,gguf
  export PYTHONUTF8=1
  [ ${#chats[@]} = 1 ] || echo "no --chats: the model will learn to answer questions about Python's library" >&2
  # Reading the chats now makes a bad row fail before the pretraining, not after it.
  question=$(ask_python '
import sft
from common import cli
from common.chat import conversations
from common.tables.rows import rows_for
def main(cfg):
    rows = (conversations.split_transcripts(row, cfg) for row in rows_for(cfg, cfg.data))
    turns = (turn for row in rows for turn in conversations.parse(row, cfg).messages)
    print(*[turn["content"][:500] for turn in turns if turn["role"] == "user"][:1])
cli.launch(main, sft.Settings)' config/sft.py ${chats[@]+"${chats[@]}"})
  prompt=${prompt:-$question}

  ask_python '
import pathlib, sys
from common import cli, manifest
with cli.as_command():
    data = [flag.removeprefix("--data=") for flag in sys.argv[2:]]
    manifest.refuse_inputs([pathlib.Path(sys.argv[1], "report.md")], {"data": data})' \
    "$out" ${text[@]+"${text[@]}"} ${chats[@]+"${chats[@]}"}

  before=$(checksum "$out/base")
  train pretrain.py config/auto.py ${text[@]+"${text[@]}"} --max_minutes="$minutes" --out_dir="$out/base" $overwrite
  if [ "$overwrite" != --overwrite ] && [ -n "$before" ] && [ -d "$out/chat" ] &&
    [ "$before" != "$(checksum "$out/base")" ]; then
    mv "$out/chat" "$out/chat-$before"
    echo "the base has trained on, so the chat model is tuned anew. The earlier one is kept as $out/chat-$before" >&2
  fi
  train sft.py config/sft.py ${chats[@]+"${chats[@]}"} --init_from="$out/base" --out_dir="$out/chat" \
    --sample_prompts=[] $overwrite || { echo "the base model is kept. Remove $out/chat to tune it anew" >&2; exit 1; }
  "$python" "$root/export.py" --init_from="$out/chat" --out="$out/chat.gguf" > /dev/null
  made=$(report "$out" "$prompt")
  ask_python '
import pathlib, sys
from common import manifest
with manifest.new_file(pathlib.Path(sys.argv[1])) as draft:
    draft.write_bytes(sys.stdin.buffer.read())' "$out/report.md" <<< "$made"
  cat "$out/report.md"
  printf '\nwrote %s. To talk to the model:\n  %q %q --init_from=%q --chat\n' \
    "$out/report.md" "$python" "$root/generate.py" "$out/chat"
}

# Keeps a model's text from being read as Markdown, or as commands to the terminal.
as_text() { LC_ALL=C tr -d '\000-\010\013-\037' | sed 's/^/    /'; }

report() {
  set -e  # a command substitution does not inherit it
  printf '# From text to a chat model\n\n## Pretraining\n\n![curves](base.png)\n\n'
  "$python" "$root/plot.py" --runs="$1/base" --out="$1/base.png"
  printf '\nOn all of the held-out text (bpb is bits per byte: lower is better, and gzip needs about 3 for an English novel):\n\n'
  "$python" "$root/eval.py" --init_from="$1/base" | tail -1 | as_text
  printf '\nA sample:\n\n'
  "$python" "$root/generate.py" --init_from="$1/base" --seed=0 --max_new_tokens=100 | as_text
  printf '\n## Chat\n\n![curves](chat.png)\n\n'
  "$python" "$root/plot.py" --runs="$1/chat" --out="$1/chat.png"
  printf '\nA conversation:\n\n'
  { printf '> %s\n' "$2"; "$python" "$root/generate.py" --init_from="$1/chat" --prompt="$2" --seed=0; } | as_text
  printf '\n## Export\n\n`chat.gguf` is the chat model for llama.cpp, and `chat.Modelfile` sets it up for Ollama.\n'
}

case ${1:-} in
  test) set_up dev; cd "$root"; exec "$python" -m pytest "${@:2}" ;;
  all) all "${@:2}" ;;
  -h | --help) usage ;;
  *) small "$@" ;;
esac
