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

Limits::Limits(u64 bytes) : bytes(bytes), resident_at_start(resident_bytes()) {}

void Budget::settle() { spent_elsewhere_ = (limits_.spent += spent_ - std::exchange(settled_, spent_)) - spent_; }

void Budget::require_room(u64 bytes) const {
  if (bytes <= limits_.bytes / 4) return;
  throw std::invalid_argument(
      "the registers and local memory of a launch's resident threads take the emulator more than " +
      std::to_string(limits_.bytes >> 22) + " MB; use smaller arrays in each thread");
}

void Budget::will_allocate(u64 bytes) {
  if ((unchecked_bytes_ += bytes) > limits_.bytes / 64) check_memory();
}

void Budget::poll() {
  next_poll_ = spent_ + kPollInterval;
  settle();
  if (limits_.halted) throw Halt{};
  if (poll_) poll_();
  check_memory();
}

void Budget::check_memory() {
  unchecked_bytes_ = 0;
  if (resident_bytes() > limits_.resident_at_start + limits_.bytes)
    findings_.halt(Problem::MemoryBudget, {}, {.offset = i64(limits_.bytes >> 20)});
}

}  // namespace ws
