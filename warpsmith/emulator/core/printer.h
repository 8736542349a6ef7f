// A kernel's printf. emulator/printing.py does the formatting.
#pragma once

#include <string>

#include "memory.h"

namespace ws {

// All threads of a run share it.
struct Output {
  static constexpr size_t kMaxCalls = 1 << 16;             // a GPU's buffer drops the rest too
  std::vector<std::pair<std::string, std::string>> calls;  // the format, and the bytes of the arguments
  SpinLock lock;
};

class Printer {
 public:
  Printer(Findings& findings, Memory& memory, Output& output) : findings_(findings), memory_(memory), output_(output) {}

  void print(const Execution& exec) {
    constexpr u64 kMaxArgumentBytes = 256;  // printf takes 32 arguments at most
    const Place format = memory_.locate(exec, Space::Generic, wide_scalar(findings_, exec, 0), 1, 1, Action::Read);
    const u8 *text = format.data(), *end = std::find(text, text + (format.region->size - format.offset), 0);
    const Region& local = exec.warp.local;
    const u64 offset = std::min(wide_scalar(findings_, exec, 2) - generic_address(Space::Local, 0), local.size);
    const u8* arguments = local.data + first_lane(exec.lanes) * local.size + offset;
    const std::lock_guard held(output_.lock);
    if (output_.calls.size() < Output::kMaxCalls)
      output_.calls.emplace_back(std::string(text, end),
                                 std::string(arguments, arguments + std::min(local.size - offset, kMaxArgumentBytes)));
  }

 private:
  Findings& findings_;
  Memory& memory_;
  Output& output_;
};

}  // namespace ws
