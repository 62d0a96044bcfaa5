cmake_minimum_required(VERSION 3.25)
project(megafp4 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

include_directories(csrc)
# A fused multiply-add rounds once where the format's definition rounds twice, and would change bytes.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra>")

include(csrc/cpu/build.cmake)
include(csrc/cuda/build.cmake)

if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY configs DESTINATION megafp4)
endif()
