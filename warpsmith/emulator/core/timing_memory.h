// What all the SMs of a GPU share in the timing model: the L2, HBM and NVLink.
#pragma once

#include "timing_clock.h"

namespace ws::timing {

struct Constants {
#define CONSTANT(name) double name = 0;
#include "timing_constants.inc"
#undef CONSTANT
};

struct Line {
  float ready = 0;                      // when its last fill has arrived
  u32 used = 0;                         // its policy's age when it was last touched
  u8 valid = 0, dirty = 0, copied = 0;  // a bit a sector; the other partition has those that are copied
  bool evict_first = false;
};

// The buffers of one call. Those that are `kept` never leave the L2.
class Lines {
 public:
  void keep(u32 buffer) { of(buffer).kept = true; }
  // Null in a buffer that is kept.
  Line* find(u32 buffer, u32 line) {
    Buffer& own = of(buffer);
    if (own.kept) return nullptr;
    if (line >> kPageShift >= own.pages.size()) own.pages.resize((line >> kPageShift) + 1);
    auto& page = own.pages[line >> kPageShift];
    if (!page) page = std::make_unique<Line[]>(1 << kPageShift);
    return &page[line % (1 << kPageShift)];
  }

 private:
  static constexpr int kPageShift = 9;
  struct Buffer {
    bool kept = false;
    std::vector<std::unique_ptr<Line[]>> pages;
  };
  Buffer& of(u32 buffer) {
    return buffer < buffers_.size() ? buffers_[buffer] : (buffers_.resize(buffer + 1), buffers_[buffer]);
  }

  std::vector<Buffer> buffers_;
};

// Walks the lines of an entry.
class LineWalk {
 public:
  LineWalk(const Recording::Launch& launch, const TraceEntry& entry)
      : span_(entry.item < launch.spans.size() ? &launch.spans[entry.item] : nullptr) {}

  bool done() const { return !span_; }
  Span next() {
    Span line = *span_;
    line.line += u32(line.stride) * index_;
    if (++index_ == line.count) index_ = 0, span_ = line.last ? nullptr : span_ + 1;
    return line;
  }

 private:
  const Span* span_;
  u32 index_ = 0;
};

struct Traffic {
  u64 hbm_read = 0, hbm_written = 0, nvlink = 0;  // sectors
};

class Uncore {
 public:
  // The lines of one request are added one by one, and then it is served.
  struct Served {
    double at_l2;   // when the L2 has all that was asked, not counting the way there and back
    double queued;  // the part of that which is a wait for bandwidth
  };

  explicit Uncore(const Constants& constants) : c_(constants) {}

  // `side` is the SM's partition. A prefetch has none.
  void add(Lines& lines, const Span& line, bool reads, bool writes, Policy policy, std::optional<bool> side);
  // A prefetch sends nothing back.
  Served serve(double now, bool delivers, Traffic& traffic);

  // Accesses that the L2 must take one at a time for their line. Returns when they are done.
  double contend(u64 line, double now, double cycles);
  // Every rank sends as much, so what limits a multicast is that each must take it in.
  double send(double now, u32 sectors, Traffic& traffic);
  // For a launch that is not replayed. Returns when HBM has moved its bytes.
  double stream(double now, u64 bytes, Traffic& traffic);

  // For what is not in Lines: whether a line that was touched at `used` is still there.
  u32 age() const { return ages_[0]; }
  bool holds(u32 used) const { return (age() - used) * kBytesATick < c_.l2_bytes; }

 private:
  static constexpr double kBytesATick = 8;  // of `ages_`

  void insert(bool evict_first);
  double fetch(double now, double cycles);

  const Constants& c_;
  Queue l2_, bridge_, hbm_, nvlink_;
  // How much has come in that can push out an ordinary line, and one that is to be evicted first.
  std::array<u32, 2> ages_{1, 1};
  double load_ = 0, wait_ = 0, last_fetch_ = 0;  // HBM's recent busy cycles, and the wait that they cause
  struct Hot {
    u64 line = 0;
    Queue queue;
  };
  std::array<Hot, 1021> hot_;

  // Of the request that is being added.
  std::vector<Line*> filled_;
  u32 sectors_ = 0, crossing_ = 0, missing_ = 0, dirtied_ = 0;
  double ready_ = 0;
  float latest_ = -1;
};

}  // namespace ws::timing
