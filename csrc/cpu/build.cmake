pybind11_add_module(_cpu NO_EXTRAS csrc/bindings/cpu.cpp csrc/cpu/dispatch.cpp csrc/cpu/pad.cpp)
target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
install(TARGETS _cpu DESTINATION megafp4/backends)

function(add_instruction_set name lanes)
  add_library(cpu_${name} OBJECT
    csrc/cpu/amax.cpp csrc/cpu/encode.cpp csrc/cpu/tuned.cpp csrc/cpu/narrow.cpp csrc/cpu/statistics.cpp
    csrc/cpu/produce.cpp csrc/cpu/dequantize.cpp csrc/cpu/gemm.cpp)
  target_compile_definitions(cpu_${name} PRIVATE MEGAFP4_ISA=${name} MEGAFP4_LANES=${lanes})
  target_compile_options(cpu_${name} PRIVATE ${ARGN})
  target_link_libraries(cpu_${name} PRIVATE OpenMP::OpenMP_CXX)
  target_link_libraries(_cpu PRIVATE cpu_${name})
endfunction()

# The portable objects link first, so theirs are the copies of standard-library templates that the linker keeps.
add_instruction_set(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 8 -mavx2 -mfma -mf16c -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
  # GCC 12 reports the undefined vectors inside its own AVX-512 headers.
  add_instruction_set(avx512 16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma
    -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_compile_definitions(_cpu PRIVATE MEGAFP4_BUILT_X86)
endif()
