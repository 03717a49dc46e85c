# shellcheck shell=bash
# What the scripts of this folder share. Each sources it first.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONPATH
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts compiles all its imports anew

# CI_HOME names a folder in which to keep what is installed, for the next time.
scratch=$(mktemp -d)
export CI_HOME=${CI_HOME:-$scratch}
mkdir -p "$CI_HOME"
CI_HOME=$(realpath "$CI_HOME")
before_exit() { :; }
trap 'before_exit; rm -rf "$scratch"' EXIT

# Those that must install without a compiler on every system.
# shellcheck disable=SC2034
extras=(--extra={cluster,examples,hdf5,hdf5-plugins,hub,images,lmdb,mongo,onnx,opencl,plots,s3}
  --extra={search,sklearn,sound,tables,tensorboard,tiff,tokenizers,urls,video,web})

install_packages() {
  local states apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
  if states=$(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>/dev/null); then
    grep -qvx installed <<<"$states" || return 0
  fi
  [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# from_conda_forge FOLDER ARGUMENTS...
from_conda_forge() {
  micromamba create -y -q --override-channels -c conda-forge -p "$@"
}

# uv, unlike pip, resolves for another system, or for the lowest versions.
uv_pip() {
  if [ ! -x "$CI_HOME/uv/bin/uv" ]; then
    python3 -m venv "$CI_HOME/uv"
    "$CI_HOME/uv/bin/pip" install -qq uv >&2
  fi
  UV_PYTHON=$CI_HOME/uv/bin/python "$CI_HOME/uv/bin/uv" pip "$1" -q --system-certs "${@:2}"
}

# prepare FOLDER ARGUMENTS...: calls the script's `install`, unless the folder has what it would
# bring. If the script's first argument is --install, that is all.
prepare() {
  local recipe
  recipe=$(cat pyproject.toml ".ci/$(basename "$0")" | cksum)
  if [ "$(cat "$1/recipe" 2>/dev/null)" != "$recipe" ]; then
    rm -rf "$1"
    install
    echo "$recipe" >"$1/recipe"
  fi
  [ "${2:-}" != --install ] || exit 0
}
