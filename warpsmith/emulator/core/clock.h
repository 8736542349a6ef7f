// Sparse vector clocks that share their structure.
//
// A clock maps an actor to the latest time of that actor that is known to have happened before.
// It is an immutable Patricia trie, so copying is a pointer copy, and a join costs only as much as
// the two clocks differ. One entry can stand for a warp, a block or a whole launch: that is what
// lets half a million threads know about each other.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "program.h"

namespace ws {

namespace actor {
// Blocks are numbered across all launches and ranks. Their actors share the block's time.
constexpr u64 thread(u32 block, u32 index) { return u64(block) << 12 | index; }
constexpr u64 warp(u32 block, u32 index) { return thread(block, 1024 + index); }
constexpr u64 all_threads(u32 block) { return thread(block, 2047); }
// The asynchronous copies that a thread has issued. No barrier covers them, only a wait for them.
constexpr u64 copies(u32 block, u32 index) { return thread(block, 2048 + index); }
// Known, at time 1, once the launch has completed.
constexpr u64 launch(u32 index) { return u64{1} << 48 | index; }
// Whatever ran on the stream before the first launch.
constexpr u64 earlier_work = launch(~0u);
}  // namespace actor

class Clock {
 public:
  Clock() = default;
  Clock(const Clock& other) : node_(other.node_) { if (node_) ++node_->users; }
  Clock(Clock&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  Clock& operator=(Clock other) noexcept { std::swap(node_, other.node_); return *this; }
  ~Clock() { if (node_) release(node_); }

  explicit operator bool() const { return node_; }
  bool operator==(const Clock& other) const { return node_ == other.node_; }
  // Equal only for the same clock, even after the other has been freed.
  u64 serial() const { return node_ ? node_->serial : 0; }
  // 0 when nothing is known of the actor.
  inline u32 time_of(u64 actor) const;

 private:
  friend class Clocks;
  struct Node;
  struct Header {
    u64 key, serial;  // a branch's key is the prefix of its subtree, then a one at the bit it tests
    u32 users, time;  // a leaf has a time above 0
  };
  explicit Clock(Header* node) : node_(node) {}
  inline const Node& node() const;
  static inline void release(Header* node);
  Header* node_ = nullptr;
};

struct Clock::Node : Header {
  Clock zero, one;
  u64 tested_bit() const { return time ? 0 : key & -key; }
};

const Clock::Node& Clock::node() const { return *static_cast<const Node*>(node_); }

void Clock::release(Header* node) {
  if (--node->users == 0) delete static_cast<Node*>(node);
}

u32 Clock::time_of(u64 actor) const {
  if (!node_) return 0;
  const Node* at = &node();
  while (!at->time) at = &(actor & at->tested_bit() ? at->one : at->zero).node();
  return at->key == actor ? at->time : 0;
}

// Makes and joins clocks, and remembers recent joins: the lanes of a warp mostly repeat one.
class Clocks {
 public:
  Clock with(const Clock& clock, u64 actor, u32 time) { return join(clock, make(actor, time, {}, {})); }

  Clock join(const Clock& a, const Clock& b) {
    if (!b || a == b) return a;
    if (!a) return b;
    if (a.node().time || b.node().time) return merge(a, b);
    const Pair pair{a.serial(), b.serial()};
    Memo& memo = recent_[PairHash{}(pair) % recent_.size()];
    if (memo.pair == pair) return memo.result;
    Clock result = costly_join(pair, a, b);
    memo = {pair, result};
    return result;
  }

 private:
  using Pair = std::pair<u64, u64>;
  struct PairHash {
    size_t operator()(const Pair& pair) const { return mix(pair.first << 32 ^ pair.second); }
  };
  struct Memo {
    Pair pair;
    Clock result;
  };

  // Every thread of a launch joins the same large clocks of earlier launches. Were those joins forgotten
  // among the many small ones, each would be built anew, and so would every join that follows from it.
  Clock costly_join(const Pair& pair, const Clock& a, const Clock& b) {
    if (const auto found = costly_.find(pair); found != costly_.end()) return found->second;
    const u64 before = steps_++;
    Clock result = merge(a, b);
    if (steps_ - before >= kCostlySteps) {
      if (costly_.size() >= kCostlyJoins) costly_.clear();
      costly_.emplace(pair, result);
    }
    return result;
  }

  Clock make(u64 key, u32 time, Clock zero, Clock one) {
    return Clock(new Clock::Node{{key, ++serial_, 1, time}, std::move(zero), std::move(one)});
  }

  Clock rebuilt(const Clock& branch, Clock zero, Clock one) {
    const Clock::Node& old = branch.node();
    return zero == old.zero && one == old.one ? branch : make(old.key, 0, std::move(zero), std::move(one));
  }

  // `inner` lies wholly under one side of `outer`.
  Clock nested(const Clock& outer, const Clock& inner, bool outer_first) {
    const Clock::Node& node = outer.node();
    auto joined = [&](const Clock& side) { return outer_first ? join(side, inner) : join(inner, side); };
    if (inner.node().key & node.tested_bit()) return rebuilt(outer, node.zero, joined(node.one));
    return rebuilt(outer, joined(node.zero), node.one);
  }

  // Returns `a` itself when `b` adds nothing to it.
  Clock merge(const Clock& a, const Clock& b) {
    const Clock::Node &x = a.node(), &y = b.node();
    const u64 x_bit = x.tested_bit(), y_bit = y.tested_bit(), differing = std::bit_floor(x.key ^ y.key);
    if (differing > std::max(x_bit, y_bit)) {
      const u64 key = (x.key & -differing) | differing;
      return x.key & differing ? make(key, 0, b, a) : make(key, 0, a, b);
    }
    if (x_bit > y_bit) return nested(a, b, true);
    if (y_bit > x_bit) return nested(b, a, false);
    if (x.time) return y.time > x.time ? b : a;
    Clock zero = join(x.zero, y.zero), one = join(x.one, y.one);
    const bool is_a = zero == x.zero && one == x.one;
    return rebuilt(is_a ? a : b, std::move(zero), std::move(one));
  }

  static constexpr u64 kCostlySteps = 64, kCostlyJoins = 1 << 18;
  u64 serial_ = 0, steps_ = 0;
  std::vector<Memo> recent_{1 << 14};
  std::unordered_map<Pair, Clock, PairHash> costly_;
};

constexpr int kScopes = 4;  // Cta to Sys
constexpr int level(Scope scope) { return int(scope) - 1; }

// What one thread has synchronized with.
struct Knowledge {
  Clock known;                          // happened before this thread's next access
  std::array<Clock, kScopes> observed;  // seen through relaxed reads; an acquire fence makes it known
  std::array<Clock, kScopes> released;  // covered by a release fence; a relaxed write passes it on

  void join(Clocks& clocks, const Knowledge& other) {
    known = clocks.join(known, other.known);
    for (int i = 0; i < kScopes; ++i) {
      observed[i] = clocks.join(observed[i], other.observed[i]);
      released[i] = clocks.join(released[i], other.released[i]);
    }
  }
};

// The knowledge of a warp's lanes: one copy until they come to differ.
class WarpKnowledge {
 public:
  bool uniform() const { return lanes_.empty(); }
  const Knowledge& of(int lane) const { return uniform() ? common_ : lanes_[lane]; }

  Knowledge& own(int lane) {
    if (uniform()) lanes_.assign(kLanes, std::exchange(common_, {}));
    return lanes_[lane];
  }

  // Applies a change that does not depend on the lane.
  template <class F>
  void update(Mask lanes, Mask alive, F&& change) {
    if (uniform() && lanes == alive) return change(common_);
    each_lane(lanes, [&](int lane) { change(own(lane)); });
  }

  void assign(Mask lanes, Mask alive, const Knowledge& knowledge) {
    if (lanes == alive) lanes_ = std::vector<Knowledge>();
    update(lanes, alive, [&](Knowledge& mine) { mine = knowledge; });
  }

  template <class F>
  void each(Mask lanes, F&& visit) const {
    if (uniform()) return visit(common_);
    each_lane(lanes, [&](int lane) { visit(lanes_[lane]); });
  }

 private:
  Knowledge common_;
  std::vector<Knowledge> lanes_;
};

}  // namespace ws
