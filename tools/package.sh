#!/usr/bin/env bash
# Builds a wheel and an sdist into dist/, then installs each of them, and the last commit through a
# git URL, into a clean environment outside the checkout, and runs `gapless demo` there.
# A build takes a while, so each of the three gets one of the supported Pythons. The last also runs
# the tests of files, since Python 3.12 and later get newer tifffile and zarr than 3.11 does, and the
# tests of what gapless reads from functions and classes, which each Python lays out differently.
#
#   tools/package.sh [FOLDER]    FOLDER, which must not exist, keeps the environments
#
# A Python that is missing comes from micromamba, if that is installed. PYTHONS="3.11 3.12" names others.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
read -ra versions <<<"${PYTHONS:-3.11 3.13 3.14}"

fail() {
  echo "package: $*" >&2
  exit 1
}

step() {
  echo "[${SECONDS}s] $*"
}

find_python() {
  local root candidate
  root=$(pyenv root 2>/dev/null || true)
  # A pyenv shim can be on PATH and refuse to run.
  for candidate in "python$1" "$root/versions/$1".*/bin/python; do
    "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && return
  done
  command -v micromamba >/dev/null &&
    micromamba create --quiet --yes --prefix "$work/python$1" --override-channels -c conda-forge \
      "python=$1" >&2 && echo "$work/python$1/bin/python"
}

# Makes the environment $1 with the Python $2, and installs the rest of the arguments into it.
environment() {
  local name=$1 python=$2
  shift 2
  "$python" -m venv "$name"
  "$name/bin/python" -m pip install --quiet --no-compile "$@"
}

# Runs what a new user would in the environment $1, which must lack the packages that follow.
try() {
  local name=$1 bin=$work/$1/bin
  shift
  mkdir "$name.run"
  (
    cd "$name.run"
    "$bin/python" - "$@" <<'PYTHON'
import importlib.util, sys
import gapless

assert gapless.__file__.startswith(sys.prefix), f"{gapless.__file__} is not the installed copy"
present = [name for name in sys.argv[1:] if importlib.util.find_spec(name)]
assert not present, f"{present} should not have been installed"
PYTHON
    "$bin/gapless" info >info.txt || fail "$name: gapless info failed: $(cat info.txt)"
    "$bin/gapless" demo >demo.txt
    grep -q "The results agree" demo.txt || fail "$name: the demo compared no results"
    [ -s gapless-demo.html ] || fail "$name: the demo wrote no timeline"
  )
}

try_torch() {
  "$1/bin/python" - <<'PYTHON'
import gapless as gl, numpy as np, torch

x = np.arange(1 << 20, dtype="f4")
assert np.array_equal(gl.map(lambda chunk: torch.mul(chunk, 2), x, using="torch"), x * 2)
PYTHON
}

try_files() {
  local python=$work/$1/bin/python
  "$python" -m pip install --quiet --no-compile "gapless[formats,url]" \
    pytest pytest-timeout hypothesis xarray pillow ome-types xmlschema ome-zarr-models
  "$python" -c 'import tifffile, zarr; print("tifffile", tifffile.__version__, "zarr", zarr.__version__)'
  (cd "$checkout" && "$python" -m pytest -q -p no:cacheprovider -m "not slow" \
    tests/formats tests/output tests/frameworks/test_language.py \
    tests/engine/test_caught_errors.py) || fail "$1: the tests failed"
}

# The stubs, py.typed, the kernel's headers and the timeline's assets are all in src.
check_contents() {
  local tracked absent
  tracked=$(git -C "$checkout/src" ls-files | sort)
  absent=$(comm -23 <(echo "$tracked") <(
    "${pythons[0]}" -c 'import sys, zipfile; print(*zipfile.ZipFile(sys.argv[1]).namelist(), sep="\n")' "$1" | sort
  ))
  [ -z "$absent" ] || fail "the wheel lacks: $absent"
}

if [ $# -gt 0 ]; then
  work=$(realpath -m "$1")
  [[ $work/ != "$checkout"/* ]] || fail "$1 is in the checkout. Name a folder outside it."
  [ ! -e "$work" ] || fail "$1 exists. Name a new folder."
  mkdir -p "$work"
else
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
fi

pythons=()
for version in "${versions[@]}"; do
  python=$(find_python "$version") ||
    fail "found no Python $version. Put it on PATH or in pyenv, or name the others in PYTHONS."
  pythons+=("$python")
done
cd "$work"

unset PYTHONPATH PYTHONDONTWRITEBYTECODE GAPLESS_DEVICE
if command -v nvidia-smi >/dev/null; then
  # Without a framework there is nothing to compute with on a GPU.
  export GAPLESS_DEVICE=cpu
fi
if command -v ccache >/dev/null; then
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$work CCACHE_NOHASHDIR=1
fi

first=${pythons[0]} second=${pythons[1 % ${#pythons[@]}]} last=${pythons[-1]}
extras=(cupy cuda numba jax h5py tifffile zarr dask)

step "building the sdist and the wheel with $("$first" -V)"
environment builder "$first" build
builder/bin/python -m build --sdist --wheel -Cbuild-dir="$work/build" --outdir dist "$checkout" \
  >build.log 2>&1 || fail "the build failed: $(tail -n 40 build.log)"
wheel=$(echo dist/*.whl) sdist=$(echo dist/*.tar.gz)
check_contents "$wheel"

step "the wheel, with no extras, on $("$first" -V)"
environment wheel "$first" "$wheel"
try wheel torch "${extras[@]}"

step "the wheel, with PyTorch but no CuPy, on $("$first" -V)"
environment torch "$first" "${wheel}[torch]" "$(grep -o 'torch==[0-9.]*' "$checkout/pyproject.toml")"
try torch cupy
try_torch torch

step "the sdist, with no extras, on $("$last" -V)"
environment sdist "$last" --no-cache-dir "$sdist"
try sdist torch "${extras[@]}"

step "the tests of files, with the newest libraries for $("$last" -V)"
try_files sdist

step "the git URL, with no extras, on $("$second" -V)"
url=$("$last" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$checkout")
environment git "$second" --no-cache-dir "git+$url"
try git torch "${extras[@]}"

mkdir -p "$checkout/dist"
cp "$wheel" "$sdist" "$checkout/dist"
step "all of them work: $wheel $sdist"
