#!/usr/bin/env bash
# The backend suite under AddressSanitizer and UndefinedBehaviorSanitizer.
#   sanitize.sh                  the quick part, which .ci/run runs
#   sanitize.sh --full           every test, on every code path, in both thread orders
#   sanitize.sh --build          only build, into build/sanitized
#   sanitize.sh --run DIR ARGS   pytest ARGS against the sanitized modules in DIR
set -euo pipefail
source "$(dirname "$0")/setup.sh"
[ "${VIRTUAL_ENV:-}" = "$MEGAFP4_VENV" ] || setup_venv dev
cd "$MEGAFP4_ROOT"
folder=build/sanitized

build() {
  mkdir -p $folder
  # Tests that plant faults may ask for the build at the same time.
  exec 9>$folder/build.lock
  flock 9
  # The compile rule puts -O1 last, where it overrides the targets' own level.
  cmake -S . -B $folder -G Ninja --log-level=WARNING -DMEGAFP4_CUDA_ARCHS=none -DMEGAFP4_EMULATOR=ON \
    -DPython_EXECUTABLE="$VIRTUAL_ENV/bin/python" -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
    -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -g1" \
    -DCMAKE_CXX_COMPILE_OBJECT="<CMAKE_CXX_COMPILER> <DEFINES> <INCLUDES> <FLAGS> -O1 -o <OBJECT> -c <SOURCE>" >/dev/null
  ninja -C $folder -j "$(nproc)" --quiet
  exec 9>&-
}

# run DIR ARGS
run() {
  # Python links no libstdc++, and ASan must find __cxa_throw at start. Python never frees all its memory.
  # Capturing at the file descriptor would swallow the report of a process that dies.
  LD_PRELOAD="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0:quarantine_size_mb=32 UBSAN_OPTIONS=print_stacktrace=1 \
    pytest -q --capture=sys --extensions "$@"
}

suite=(-n 2 --dist worksteal --max-worker-restart 0 tests/kernels tests/layers/test_linear.py)
read -ra both_orders < <(python -c 'import megafp4 as mf
print(*(f"--backend=cpu:{name}" for name in mf.backends.cpu_instruction_sets()))')
both_orders+=(--backend=cuda_emulated:{sm_80,sm_90\,reversed,sm_100,sm_120\,reversed})

case "${1:-}" in
  --build) build ;;
  --run) run "${@:2}" ;;
  "")
    build
    run $folder "${suite[@]}" "${both_orders[@]}"
    ;;
  --full)
    build
    run $folder "${suite[@]}" "${both_orders[@]}" --backend=cuda_emulated:sm_100,safe \
      --full -m "not slow or sanitized"
    # Order shows in the results, so the other one needs no sanitizer.
    pytest -q "${suite[@]}" --backend=cuda_emulated:{sm_80\,reversed,sm_90,sm_100\,reversed,sm_120} \
      --backend=cuda_emulated:{sm_103,sm_121\,reversed,sm_120\,safe\,reversed}
    ;;
  *)
    echo "usage: $0 [--full | --build | --run DIR PYTEST_ARGUMENTS]" >&2
    exit 2
    ;;
esac
