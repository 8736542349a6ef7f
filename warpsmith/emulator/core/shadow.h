// Shadow memory: the history of accesses that races are judged against.
#pragma once

#include <span>

#include "arena.h"
#include "clock.h"
#include "program.h"

namespace ws {

// One instruction's access by some lanes of one warp, linked to the accesses before it.
// Records are immutable and shared: all the words that one instruction touches usually share one.
struct Record {
  u32 block = 0, time = 0, pc = 0;
  Mask lanes = 0;  // rotated right by the anchor of the History that points here
  u32 next = 0;
  u32 channel = 0, phase = 0;  // the mbarrier that completes it, if any, and that mbarrier's time then
  u8 warp = 0;
  Agent agent = Agent::Thread;
  Scope narrowest : 4 = Scope::Weak;  // the narrowest scope of any access from here on
  Scope span : 4 = Scope::Cta;        // the smallest scope that holds all their threads
  bool covers : 1 = false;            // a strong write that comes after all the others, having seen the last
  bool local : 1 = false;             // they are all synchronous, and of this block

  bool synchronous() const { return agent <= Agent::Together; }
  bool same_as(const Record& o) const {
    return block == o.block && time == o.time && pc == o.pc && lanes == o.lanes && next == o.next && warp == o.warp &&
           channel == o.channel && phase == o.phase && agent == o.agent && covers == o.covers;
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
  // Equal for two lanes if the accesses of the two lists lie as far from each.
  u32 seen_from(int lane) const { return (packed & ~31u) | ((lane - packed) & 31); }
  explicit operator bool() const { return packed; }
  bool operator==(const History&) const = default;
};

// All the records of a run, in chunks that its threads take one at a time.
class RecordStore {
 public:
  static constexpr u32 kLimit = 1 << 26, kChunk = 1 << 12;

  Record& operator[](u32 index) const { return chunks_[index / kChunk][index % kChunk]; }
  u32 size() const { return taken_.load(std::memory_order_relaxed) * kChunk; }
  bool full() const { return size() >= kLimit; }

  // The index of its first record.
  u32 take_chunk() {
    const std::lock_guard held(lock_);
    const u32 chunk = taken_++;
    if (chunk >= chunks_.size()) throw std::bad_alloc();
    chunks_[chunk] = arena_.make<Record>(kChunk);
    return chunk * kChunk;
  }

 private:
  // The limit is looked at now and then, so there is room beyond it.
  std::array<Record*, 2 * kLimit / kChunk> chunks_{};
  std::atomic<u32> taken_ = 0;
  Arena arena_;
  SpinLock lock_;
};

// One thread's view of them. Record 0 stands for none.
class Records {
 public:
  explicit Records(RecordStore& store)
      : store_(store), next_(store.take_chunk() + 1), end_(next_ - 1 + RecordStore::kChunk) {}
  const Record& operator[](u32 index) const { return store_[index]; }
  bool full() const { return store_.full(); }

  // Where the next record is to be written. Written anywhere else and copied, it would stall the processor.
  Record& draft() {
    if (next_ == end_) end_ = (next_ = store_.take_chunk()) + RecordStore::kChunk;
    return store_[next_];
  }

  // The index of the draft, or of a recent record like it.
  u32 intern(const Record& draft) {
    const u64 hash = (draft.block * 0x9E3779B1u + draft.time * 0x85EBCA6Bu + draft.pc * 0xC2B2AE35u +
                      draft.next * 0x27D4EB2Fu + draft.lanes * 0x165667B1u + draft.warp) *
                     0x9E3779B97F4A7C15ull;
    Recent& seen = recent_[hash >> 54];
    if (seen.tag != u32(hash) || !seen.index || !draft.same_as(store_[seen.index])) seen = {next_++, u32(hash)};
    return seen.index;
  }

 private:
  struct Recent {
    u32 index = 0, tag = 0;
  };

  RecordStore& store_;
  u32 next_, end_;
  std::array<Recent, 1 << 10> recent_;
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
  u32 stale_reads = 0;           // the reads from this record on came before the last write
  Scope narrowest = Scope::Sys;  // of the writes, which spares a poll the look at their records
  bool polled = false;           // a load has seen the last write
  Counted<Releases> releases;
};

// The cells of a page start at 16 bytes each, and split when a narrower access arrives.
struct Page {
  static constexpr int kShift = 10;
  static constexpr u64 kBytes = 1 << kShift;
  static constexpr u32 kSpare = 3;  // cells after the last, so that any can be read with the next three
  u8 cell_shift = 4;
  SpinLock lock;
  Cell* cells = nullptr;                 // null until it is first accessed
  std::unique_ptr<StrongCell[]> strong;  // null until its first strong access

  size_t size() const { return cells ? kBytes >> cell_shift : 0; }
};

// Made in chunks as they are touched, since a cache of tens of gigabytes has only a few slots in use.
class Pages {
 public:
  void cover(u64 bytes) {
    chunk_pages_ = std::min<u64>((bytes >> Page::kShift) + 1, kChunkPages);
    chunks_.resize((bytes >> Page::kShift) / kChunkPages + 1);
  }
  bool empty() const { return chunks_.empty(); }

  Page& at(u64 index) {
    Page* chunk = std::atomic_ref(chunks_[index / kChunkPages]).load(std::memory_order_acquire);
    if (!chunk) [[unlikely]]
      chunk = make_chunk(index / kChunkPages);
    return chunk[index % kChunkPages];
  }

  [[gnu::noinline]] void refine(Page& page, int shift) {
    const size_t count = Page::kBytes >> shift, by = page.cell_shift - shift;
    const std::lock_guard held(lock_);
    if (!arena_) arena_ = std::make_unique<Arena>();
    const Cell* coarse = std::exchange(page.cells, arena_->make<Cell>(count + Page::kSpare));
    for (size_t i = 0; coarse && i < count; ++i) page.cells[i] = coarse[i >> by];
    if (page.strong) {
      const auto strong = std::exchange(page.strong, std::make_unique<StrongCell[]>(count));
      for (size_t i = 0; i < count; ++i) page.strong[i] = strong[i >> by];
    }
    page.cell_shift = u8(shift);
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
  std::vector<Page*> chunks_;
  std::vector<std::unique_ptr<Page[]>> owned_;
  std::unique_ptr<Arena> arena_;  // of the cells
  SpinLock lock_;

  [[gnu::noinline]] Page* make_chunk(u64 index) {
    const std::lock_guard held(lock_);
    if (!chunks_[index])
      std::atomic_ref(chunks_[index])
          .store(owned_.emplace_back(std::make_unique<Page[]>(chunk_pages_)).get(), std::memory_order_release);
    return chunks_[index];
  }
};

// The way to the cells of some Pages. It holds the lock of the page that it is on.
class Cursor {
 public:
  // With `shared`, other threads may be in these pages too.
  Cursor(Pages& pages, bool shared) : pages_(pages), locks_(shared && Concurrency::on()) {}
  Cursor(const Cursor&) = delete;
  ~Cursor() { leave(); }

  // The page that holds `place`, with cells of 1 << `shift` bytes or fewer.
  Page& seek(u64 place, int shift) {
    if (place >> Page::kShift != index_ || shift < page_->cell_shift) turn(place >> Page::kShift, shift);
    return *page_;
  }
  static size_t cell_of(const Page& page, u64 place) { return place % (1 << Page::kShift) >> page.cell_shift; }

  void leave() {
    if (locks_ && index_ != kNone) page_->lock.unlock();
    index_ = kNone;
  }

 private:
  static constexpr u64 kNone = ~u64{0};

  [[gnu::always_inline]] void turn(u64 index, int shift) {
    leave();
    page_ = &pages_.at(index);
    if (locks_) page_->lock.lock();
    index_ = index;
    if (shift < page_->cell_shift || !page_->cells) pages_.refine(*page_, std::min<int>(shift, page_->cell_shift));
  }

  Pages& pages_;
  const bool locks_;
  u64 index_ = kNone;
  Page* page_ = nullptr;
};

}  // namespace ws
