// Shadow memory: the history of accesses that races are judged against.
#pragma once

#include "clock.h"
#include "program.h"

namespace ws {

// One instruction's access by some lanes of one warp, linked to the accesses before it.
// Records are immutable and shared: all the words that one instruction touches usually share one.
struct Record {
  u32 block = 0, time = 0, pc = 0;
  Mask lanes = 0;  // rotated right by the anchor of the History that points here
  u32 next = 0;
  u32 channel = 0;  // the mbarrier of a Signalled access, whose time this then is
  u8 warp = 0;
  Agent agent = Agent::Thread;
  Scope narrowest = Scope::Weak;  // the narrowest scope of any access from here on
  Scope span = Scope::Cta;        // the smallest scope that holds all their threads

  bool synchronous() const { return agent <= Agent::Together; }
  bool same_as(const Record& o) const {
    return block == o.block && time == o.time && pc == o.pc && lanes == o.lanes && next == o.next && warp == o.warp &&
           channel == o.channel && agent == o.agent;
  }
};

// A list of records. Lanes are kept relative to an anchor lane, so that lists which differ only in
// the lane, as those of neighbouring words do, are the same list.
struct History {
  u32 packed = 0;
  History() = default;
  History(u32 head, int anchor) : packed(head << 5 | anchor) {}
  u32 head() const { return packed >> 5; }
  int anchor() const { return packed & 31; }
  explicit operator bool() const { return packed; }
  bool operator==(const History&) const = default;
};

class Records {
 public:
  static constexpr u32 kLimit = 1 << 26;

  Records() { append({}); }
  const Record& operator[](u32 index) const { return chunks_[index >> 16][index & 0xFFFF]; }
  bool full() const { return size_ >= kLimit; }

  u32 intern(const Record& record) {
    if (record.same_as((*this)[last_]) && last_) return last_;
    const u64 who = u64(record.block) << 37 ^ u64(record.warp) << 32 ^ record.time;
    u32& seen = recent_[mix(who ^ mix(u64(record.pc) << 32 ^ record.next) ^ record.lanes) % recent_.size()];
    if (!seen || !record.same_as((*this)[seen])) seen = append(record);
    return last_ = seen;
  }

 private:
  u32 append(const Record& record) {
    if (size_ % 0x10000 == 0) chunks_.push_back(std::make_unique<Record[]>(0x10000));
    chunks_.back()[size_ & 0xFFFF] = record;
    return size_++;
  }

  std::vector<std::unique_ptr<Record[]>> chunks_;
  std::vector<u32> recent_ = std::vector<u32>(1 << 12);
  u32 size_ = 0, last_ = 0;
};

// What a location's value carries to whoever acquires it: a clock for each group of threads that
// shares a scope with a releasing thread.
struct Release {
  u64 domain;
  Clock clock;
  bool operator==(const Release&) const = default;
};
using Releases = std::vector<Release>;  // sorted by domain

struct Cell {
  History write;  // the last weak write; several only if they stored the same bytes
  History reads;  // the weak reads since
  bool operator==(const Cell&) const = default;
};

// The strong accesses since the last weak write. Few pages have any.
struct StrongCell {
  History writes, reads;
  u32 stale_reads = 0;  // the reads from this record on came before the last write
  std::shared_ptr<Releases> releases;
};

// The cells of a page start at 16 bytes each, and split when a narrower access arrives.
struct Page {
  static constexpr int kShift = 10;
  int cell_shift = 4;
  std::vector<Cell> cells;
  std::vector<StrongCell> strong;

  [[gnu::noinline]] void refine(int shift) {
    split(cells, cell_shift - shift);
    split(strong, cell_shift - shift);
    cell_shift = shift;
    cells.resize(1 << (kShift - shift));
  }

 private:
  template <class T>
  static void split(std::vector<T>& coarse, int by) {
    std::vector<T> fine(coarse.size() << by);
    for (size_t i = 0; i < fine.size(); ++i) fine[i] = coarse[i >> by];
    coarse = std::move(fine);
  }
};

// Made in chunks as they are touched, since a cache of tens of gigabytes has only a few slots in use.
class Pages {
 public:
  void cover(u64 bytes) {
    chunk_pages_ = std::min<u64>((bytes >> Page::kShift) + 1, kChunkPages);
    chunks_.resize((bytes >> Page::kShift) / kChunkPages + 1);
  }
  bool empty() const { return chunks_.empty(); }

  Page& at(u64 offset) {
    const u64 index = offset >> Page::kShift;
    auto& chunk = chunks_[index / kChunkPages];
    if (!chunk) [[unlikely]]
      chunk = std::make_unique<Page[]>(chunk_pages_);
    return chunk[index % kChunkPages];
  }

  // Calls `visit` with the offset of each page that was made, and the page.
  template <class F>
  void each(F&& visit) const {
    for (u64 chunk = 0; chunk < chunks_.size(); ++chunk)
      for (u64 i = 0; chunks_[chunk] && i < chunk_pages_; ++i)
        visit((chunk * kChunkPages + i) << Page::kShift, chunks_[chunk][i]);
  }

 private:
  static constexpr u64 kChunkPages = 256;
  u64 chunk_pages_ = 0;
  std::vector<std::unique_ptr<Page[]>> chunks_;
};

}  // namespace ws
