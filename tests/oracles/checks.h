// An oracle program holds named checks, and runs the one that its argument names.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

inline uint64_t comparisons = 0;

inline void expect_equal(const char* what, uint64_t input, uint64_t found, uint64_t expected) {
  ++comparisons;
  if (found == expected) return;
  printf("%s(%#llx) gave %#llx, expected %#llx\n", what, static_cast<unsigned long long>(input),
         static_cast<unsigned long long>(found), static_cast<unsigned long long>(expected));
  exit(1);
}

inline int run_check(int argc, char** argv, const std::map<std::string, void (*)()>& checks) {
  if (argc != 2 || !checks.count(argv[1])) return 2;
  checks.at(argv[1])();
  return comparisons == 0;
}
