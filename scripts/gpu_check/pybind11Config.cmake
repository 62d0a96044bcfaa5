# Stands in for the pybind11 package, with the headers in PYBIND11_HEADERS: PyTorch ships those, but no CMake files.
function(pybind11_add_module name)
  cmake_parse_arguments(PARSE_ARGV 1 module NO_EXTRAS "" "")
  Python_add_library(${name} MODULE WITH_SOABI ${module_UNPARSED_ARGUMENTS})
  target_include_directories(${name} SYSTEM PRIVATE ${PYBIND11_HEADERS})
endfunction()
