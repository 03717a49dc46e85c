# shellcheck shell=bash
# What the scripts of this folder share. Each sources it first.
set -euo pipefail
cd "$(dirname "$0")/.."
unset MOKOSH_CACHE PYTHONPATH PYTHONPYCACHEPREFIX
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts compiles all its imports anew

# CI_HOME names a folder in which to keep what is installed, for the next time.
scratch=$(mktemp -d)
export CI_HOME=${CI_HOME:-$scratch}
mkdir -p "$CI_HOME"
CI_HOME=$(realpath "$CI_HOME")
before_exit() { :; }
trap 'before_exit; rm -rf "$scratch"' EXIT

# stage NAME COMMAND...: runs it, and notes its result and its times for `summary`.
stage() {
  local result=ok times TIMEFORMAT='%0R %0U %0S' wall user system
  echo "== $1"
  { times=$({ time "${@:2}" >&3 2>&4 3>&- 4>&-; } 2>&1) || result=FAILED; } 3>&1 4>&2
  read -r wall user system <<<"${times##*$'\n'}"
  printf '%-6s %5d s %5d s of CPU  %s\n' $result "$wall" $((user + system)) "$1" >>"$scratch/stages"
}

summary() {
  cat "$scratch/stages"
  ! grep -q ^FAILED "$scratch/stages"
}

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
  UV_HTTP_TIMEOUT=180 UV_PYTHON=$CI_HOME/uv/bin/python \
    "$CI_HOME/uv/bin/uv" pip "$1" -q --system-certs "${@:2}"
}

# prepare FOLDER ARGUMENTS...: calls the script's `install`, unless the folder has what it would
# bring. If the script's first argument is --install, that is all.
prepare() {
  local recipe
  recipe=$(declare -f install | cat - pyproject.toml | cksum)
  if [ "$(cat "$1/recipe" 2>/dev/null)" != "$recipe" ]; then
    rm -rf "$1"
    install
    echo "$recipe" >"$1/recipe"
  fi
  [ "${2:-}" != --install ] || exit 0
}
