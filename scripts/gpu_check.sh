#!/usr/bin/env bash
# Builds for this machine's GPU, offline, and checks it within 10 minutes: doctor, benchmark, trainer, tests, whole
# steps and compute-sanitizer. Needs PyTorch, pytest, CMake, nvcc and a C++ compiler. Installs nothing.
#
#   --rehearse            run the same steps on the CPU emulator; this says nothing about a GPU
#   PYTHON                the interpreter (python3)
#   MEGAFP4_CUDA_ARCHS    the architectures to build (native)
#   MEGAFP4_CHECK_DIR     the folder for the build and the logs (build/gpu_check)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
readonly limit_seconds=590

die() {
  echo "error: $1" >&2
  exit 1
}

case "$*" in
"") rehearse=false ;;
--rehearse) rehearse=true ;;
*) die "the only option is --rehearse, got: $*" ;;
esac

# A build made outside NVIDIA's container is of no use inside it.
mkdir -p "${MEGAFP4_CHECK_DIR:=$root/build/gpu_check${NVIDIA_PYTORCH_VERSION:+-nvidia-$NVIDIA_PYTORCH_VERSION}}"
work=$(cd "$MEGAFP4_CHECK_DIR" && pwd)
log=$work/$(date +%Y-%m-%d_%H-%M-%S).log
exec > >(tee --ignore-interrupts "$log") 2>&1
logger=$!
trap 'echo "The whole log is in $log"; exec >&- 2>&-; wait $logger' EXIT
echo "Logging to $log"
# A step that runs out of time must not take its output with it.
export PYTHONUNBUFFERED=1

python=$(command -v "${PYTHON:-python3}") || die "${PYTHON:-python3} was not found: name an interpreter in PYTHON"
[[ $python = /* ]] || python=$PWD/$python
has_module() { "$python" -c "import $1" 2>/dev/null; }
for module in torch pytest; do has_module $module || die "$python cannot import $module"; done
command -v cmake >/dev/null || die "cmake is not on PATH"

if $rehearse; then
  echo "A rehearsal on the CPU emulator: nothing below runs on a GPU."
  archs=none emulator=ON backends=(cuda_emulated:sm_120) options=(--rehearse)
  export CUDA_VISIBLE_DEVICES=
else
  gpus=$("$python" -P "$root/megafp4/machine/gpus.py")
  [ "$gpus" != 0 ] || die "PyTorch sees no GPU. --rehearse runs these steps on the CPU emulator"
  archs=${MEGAFP4_CUDA_ARCHS:-native} emulator=OFF backends=(cuda cuda:safe) options=()
  [ "$archs" != native ] || command -v nvidia-smi >/dev/null ||
    die "nvidia-smi is not on PATH: name the card's architecture, as in MEGAFP4_CUDA_ARCHS=90"
  nvidia-smi || true
fi

summary=() failed=0
note() { summary+=("$(printf '%-30s %s' "$1" "$2")"); }

tests=("$root"/tests/kernels/test_{self_check,gpu,specialised,quantize,fast_specs,groups,gemm,gemm_results}.py)
tests+=("$root"/tests/kernels/test_{float_gemm,scale_rules,tensor_stats,vectors,cuda_paths}.py)
selection=cuda
if has_module yaml; then
  tests+=("$root"/tests/layers/test_{gpu_products,linear}.py)
else
  echo "PyYAML is missing, so the tests and the timings that load a shipped recipe are left out."
  selection="cuda and not test_moe_training"
  note "tests of shipped recipes" "NOT RUN: PyYAML is missing"
  note "the default recipe's timings" "NOT RUN: PyYAML is missing"
fi
# Between them these launch every kernel, at sizes that leave partial tiles.
few_tests="test_they_pass or test_operands_at_any_address or test_bad_splits_on_the_device"
if $rehearse; then selection="($selection) and (test_packing or test_fused_weight or test_moe_training or test_gpu.py)"; fi

# step NAME SECONDS COMMAND...: a failure is recorded, and the later steps still run.
step() {
  local name=$1 seconds=$2 started=$SECONDS status=0
  shift 2
  printf '\n== %s\n' "$name"
  seconds=$((seconds < limit_seconds - SECONDS ? seconds : limit_seconds - SECONDS))
  if ((seconds > 0)); then timeout --kill-after=5 "$seconds" "$@" </dev/null || status=$?; else status=124; fi
  case $status in
  0) note "$name" "ok, $((SECONDS - started)) s" ;;
  124) note "$name" "FAILED: out of time" ;;
  *) note "$name" "FAILED with status $status" ;;
  esac
  ((status == 0)) || failed=1
}

finish() {
  printf '\n== summary, after %s s\n' "$SECONDS"
  printf '%s\n' "${summary[@]}"
  exit $failed
}

site=$work/site
headers=$("$python" -c '
import importlib.util, pathlib
specs = filter(None, map(importlib.util.find_spec, ("torch", "pybind11")))
folders = (pathlib.Path(spec.origin).with_name("include") for spec in specs)
print(next((folder for folder in folders if (folder / "pybind11").is_dir()), ""))')
[ -n "$headers" ] || die "this PyTorch ships no pybind11 headers: install pybind11"

step configure 60 cmake -S "$root" -B "$work/cmake" -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$python" \
  -Dpybind11_DIR="$root/scripts/gpu_check" -DPYBIND11_HEADERS="$headers" \
  -DMEGAFP4_CUDA_ARCHS="$archs" -DMEGAFP4_EMULATOR=$emulator
((failed == 0)) || finish
step build 400 cmake --build "$work/cmake" --parallel "$(nproc)"
((failed == 0)) || finish

rm -rf "$site"
mkdir "$site"
cp -R "$root/megafp4" "$root/scripts/gpu_check/sitecustomize.py" "$site"
cmake --install "$work/cmake" --prefix "$site" >/dev/null
cd "$site"
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
found=$("$python" -c 'import importlib.util; print(importlib.util.find_spec("megafp4").origin)')
[ "$found" -ef "$site/megafp4/__init__.py" ] || die "the megafp4 in $found hides the one just built: uninstall it"

pytest=("$python" -m pytest -q -p no:cacheprovider -m "not emulator")
step doctor 60 "$python" -m megafp4.doctor --backend "${backends[0]}"
step benchmark 90 "$python" "$root/scripts/benchmarks/gpu.py" "${options[@]}"
missing=()
has_module megatron || missing+=(megatron-core)
has_module hydra || missing+=(hydra-core)
has_module xopen || missing+=(xopen)
if ((${#missing[@]})); then
  note trainer "NOT RUN: it needs ${missing[*]}"
  note "whole steps" "NOT RUN: they need ${missing[*]}"
else
  step trainer 300 "$python" "$root/scripts/gpu_check/trainer.py" "$work/trainer" "${options[@]}"
fi
step tests 240 "${pytest[@]}" "${backends[@]/#/--backend=}" -k "$selection" "${tests[@]}"
((${#missing[@]})) ||
  step "whole steps" 300 "$python" "$root/scripts/gpu_check/whole_steps.py" "$work/whole_steps" "${options[@]}"

subset=("${pytest[@]}" "${backends[@]/#/--backend=}" -k "$few_tests" "$root"/tests/kernels/test_{self_check,cuda_paths}.py)
toolkit=${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}
if $rehearse; then
  step "compute-sanitizer's tests" 120 "${subset[@]}"
  note compute-sanitizer "NOT RUN: it needs a GPU"
elif sanitizer=$(PATH=$PATH:$toolkit/bin command -v compute-sanitizer); then
  for tool in memcheck racecheck; do
    # PyTorch's allocator would hide an overrun inside one of its large blocks.
    step $tool 120 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "$sanitizer" --tool $tool --error-exitcode 1 \
      --kernel-name kns=megafp4 --report-api-errors no "${subset[@]}"
  done
else
  note compute-sanitizer "NOT RUN: it is neither on PATH nor in $toolkit/bin"
fi
finish
