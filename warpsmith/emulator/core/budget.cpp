#include "budget.h"

#include <unistd.h>

#include <cstdio>
#include <stdexcept>
#include <string>

namespace ws {
namespace {

constexpr u64 kPollInterval = 1 << 18;  // instructions

// 0 on a system without /proc.
u64 resident_bytes() {
  std::FILE* file = std::fopen("/proc/self/statm", "re");
  if (!file) return 0;
  unsigned long long pages = 0;
  const bool parsed = std::fscanf(file, "%*s %llu", &pages) == 1;
  std::fclose(file);
  return parsed ? pages * u64(sysconf(_SC_PAGESIZE)) : 0;
}

}  // namespace

Budget::Budget(Findings& findings, u64 instructions, u64 bytes)
    : findings_(findings), instruction_limit_(instructions), byte_limit_(bytes), resident_at_start_(resident_bytes()) {}

void Budget::require_room(u64 bytes) const {
  if (bytes <= byte_limit_ / 4) return;
  throw std::invalid_argument(
      "the registers and local memory of a launch's resident threads take the emulator more than " +
      std::to_string(byte_limit_ >> 22) + " MB; use smaller arrays in each thread");
}

void Budget::will_allocate(u64 bytes) {
  if ((unchecked_bytes_ += bytes) > byte_limit_ / 64) check_memory();
}

void Budget::poll() {
  next_poll_ = spent_ + kPollInterval;
  poll_();
  check_memory();
}

void Budget::check_memory() {
  unchecked_bytes_ = 0;
  if (resident_bytes() > resident_at_start_ + byte_limit_)
    findings_.halt(Problem::MemoryBudget, {}, {.offset = i64(byte_limit_ >> 20)});
}

}  // namespace ws
