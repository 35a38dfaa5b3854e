#!/usr/bin/env bash
# bash run.sh [--name=value ...]    set up .venv, pretrain config/small.py on all visible GPUs, and sample
# bash run.sh test [pytest args]    set up .venv and run the tests
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)

# Creates the environment, and installs again only when pyproject.toml has changed.
set_up() {
  local extras=$1 venv=$root/.venv
  if [ ! -f "$venv/pyvenv.cfg" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "flatlm needs Python 3.11 or later: set PYTHON to one")'
    "${PYTHON:-python3}" -m venv "$venv"
  fi
  python=$venv/bin/python
  [ -x "$python" ] || python=$venv/Scripts/python.exe
  if ! cmp -s "$root/pyproject.toml" "$venv/installed-$extras"; then
    echo "installing into $venv" >&2
    # The tested version, unless you put a build of your own there.
    "$python" -m pip show -q torch 2>/dev/null || "$python" -m pip install -q torch==2.13.0
    (cd "$root" && "$python" -m pip install -q -e ".[$extras]")
    cp "$root/pyproject.toml" "$venv/installed-$extras"
  fi
}

if [ "${1:-}" = test ]; then
  set_up dev
  cd "$root"
  exec "$python" -m pytest "${@:2}"
fi

set_up parquet
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
launcher=()
[ "$gpus" -le 1 ] || launcher=(-m torch.distributed.run --standalone --nproc_per_node "$gpus")
"$python" ${launcher[@]+"${launcher[@]}"} "$root/pretrain.py" config/small.py "$@"

out_dir=$(PYTHONPATH=$root "$python" -c '
import sys, pretrain
from common.settings import parse
print(parse(pretrain.Settings, sys.argv[1:]).out_dir)' config/small.py "$@")
"$python" "$root/generate.py" --init_from="$out_dir" --num_samples=2
