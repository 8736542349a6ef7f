// Global memory. All threads of a run share it.
#pragma once

#include "addresses.h"
#include "region.h"

namespace ws {

class Buffers {
 public:
  // The caller keeps `data` alive. `address` names the buffer's window, and where in it the buffer starts.
  void add(u64 address, u8* data, u64 size, u32 flags, i32 home);
  // Of the buffer at `address`, only the `bytes` from each of these offsets on may be written.
  void set_runs(u64 address, std::vector<u64> runs, u64 bytes);
  // An address whose multimem accesses go to `size` bytes at each of `members`.
  void add_multicast(u64 address, std::vector<u64> members, u64 size);

  // Null if the window holds none.
  Region* in(u64 window) const { return window < by_window_.size() ? by_window_[window].get() : nullptr; }
  Region& at(u64 address) const;

  template <class F>
  void each(F&& visit) const {
    for (const auto& buffer : by_window_)
      if (buffer) visit(*buffer);
  }

  // Advances after each turn in which a cluster has changed memory.
  std::atomic<u64> epoch = 1;

 private:
  std::vector<std::unique_ptr<Region>> by_window_;
};

}  // namespace ws
