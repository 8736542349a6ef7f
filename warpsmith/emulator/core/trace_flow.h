// Which writes each poll found. The timing model makes the poll wait until they have landed.
#pragma once

#include <unordered_map>

#include "access.h"

namespace ws {

class Flow {
 public:
  // A stretch of `ids`.
  struct Writes {
    u32 first = 0, count = 0;
  };
  // One execution of a store or an atomic by one warp.
  struct Write {
    u32 launch, cluster, block, warp, pc;  // a cluster goes by its first block
    bool leaves;                           // for another rank
    bool followed = false;                 // the same instruction's next atomic has built on it
    Writes built_on{};                     // by an atomic
  };
  // What one access of the trace has to do with others.
  struct Link {
    u32 write = 0;
    Writes found{};
  };

  // These return numbers from 1 on.
  u32 add_write(const Execution& exec, bool leaves);
  u32 add_link(const Link& link);
  // Makes `link` a new one, that has also found what `other` has.
  void add_found(u32& link, u32 other);

  Writes found_by(const Access& access, Mask lanes);
  void mark(const Access& access, Mask lanes, u32 write);
  void mark_range(const Access& access, u64 offset, u64 bytes, u32 write);

  std::span<const u32> ids(Writes writes) const { return std::span(ids_).subspan(writes.first, writes.count); }
  Link& link(u32 number) { return links_[number]; }
  const std::vector<Link>& links() const { return links_; }
  const std::vector<Write>& writes() const { return writes_; }

 private:
  static constexpr int kPageShift = 10;
  using Page = std::array<u32, 1 << kPageShift>;  // the last write to each word

  // Null if nothing was written near it, and it is not to be made.
  u32* word(const Access& access, u64 offset, bool make);
  // Calls `visit` with the words of these bytes, page by page.
  template <class F>
  void each_page(const Access& access, u64 offset, u64 bytes, bool make, F&& visit);

  std::vector<Write> writes_{Write{}};
  std::vector<Link> links_{Link{}};
  std::vector<u32> ids_;
  std::unordered_map<u64, Page> pages_;
  u64 last_key_ = ~u64{0};
  Page* last_page_ = nullptr;
};

}  // namespace ws
