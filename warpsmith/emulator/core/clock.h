// Sparse vector clocks that share their structure.
//
// A clock maps an actor to the latest time of that actor that is known to have happened before.
// It is an immutable Patricia trie, so copying is a pointer copy, and a join costs only as much as
// the two clocks differ. One entry can stand for a warp, a block or a whole launch: that is what
// lets half a million threads know about each other.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <unordered_map>
#include <utility>
#include <vector>

#include "sharing.h"

namespace ws {

// Who makes an access. All but the first two go on by themselves: no barrier covers them, only a wait for them.
enum class Agent : u8 {
  Thread,
  Together,  // the lanes of a warp as one, so that each of them comes after all of it
  Copy,
  BulkRead,
  BulkWrite,
  Mma,
  TensorLoad,
  TensorStore,
  GroupMma,   // wgmma
  LoadUsed,   // makes no access; to know it is to be behind a use of what those TensorLoads loaded
  Converged,  // makes no access; to know it is to be behind the issue of what its warp did
  MmaIssued,  // makes no access; to know it is to be behind those MMAs in the pipeline
  Signalled,  // completes on a phase of an mbarrier
};

namespace actor {
// Blocks are numbered across all launches and ranks. Their actors share the block's time.
constexpr int kRunBits = 10, kBlockShift = 19;
// One agent of a warp's lanes `first` to `last`.
constexpr u64 lanes(u32 block, u32 warp, Agent agent, u32 first = 0, u32 last = kLanes - 1) {
  return u64(block) << kBlockShift | u64(agent) << 15 | warp << kRunBits | first << 5 | last;
}
constexpr Mask lanes_of(u64 actor) { return kAllLanes << (actor >> 5 & 31) & kAllLanes >> (31 - (actor & 31)); }
constexpr u64 all_threads(u32 block) { return lanes(block, 0, Agent(15)); }
// Known once every block of the cluster has started.
constexpr u64 cluster_started(u32 first_block) { return lanes(first_block, 1, Agent(15)); }

constexpr u32 block_of(u64 actor) { return u32(actor >> kBlockShift); }

constexpr int kFamilyShift = 48;
enum Family : u64 { kThreads, kLaunches, kMbarriers, kProxyFences };
// Known, at time 1, once the launch has completed.
constexpr u64 launch(u32 index) { return kLaunches << kFamilyShift | index; }
// Known, at time 1, after the launch's dependency wait.
constexpr u64 waited(u32 index) { return launch(index) | u64{1} << 32; }
// Whatever ran on the stream before the first launch.
constexpr u64 earlier_work = launch(~0u);
// At time 1 it is initialised, and at time n + 2 its phase n is complete.
constexpr u64 mbarrier(u32 id) { return kMbarriers << kFamilyShift | id; }
// Its time numbers the warp's last fence among all of the run's.
constexpr u64 proxy_fences(u32 block, u32 index) { return kProxyFences << kFamilyShift | u64(block) << 5 | index; }

// Launches and mbarriers are numbered densely, and learnt of together. So a leaf of a clock holds several.
constexpr u64 kPack = 4;
constexpr bool is_packed(u64 actor) {
  return actor >> kFamilyShift == kLaunches || actor >> kFamilyShift == kMbarriers;
}
constexpr u64 leaf_of(u64 actor) { return is_packed(actor) ? actor & -kPack : actor; }
}  // namespace actor

// Memory for the nodes of one run's clocks, of which there are tens of millions. A slab's first cell names its pool.
class NodePool {
 public:
  static constexpr size_t kCellBytes = 40, kSlabBytes = 1 << 21;

  void* take() {
    if (free_) return std::exchange(free_, *static_cast<void**>(free_));
    if (next_ == end_) grow();
    return std::exchange(next_, next_ + kCellBytes);
  }

  static void give_back(void* cell) {
    NodePool* pool = Concurrency::on() ? of_this_thread : nullptr;
    if (!pool) pool = *reinterpret_cast<NodePool**>(uintptr_t(cell) & -kSlabBytes);
    *static_cast<void**>(cell) = std::exchange(pool->free_, cell);
  }

  // Set while threads share a run. Each then keeps the cells that it frees, whichever pool they came from.
  static inline thread_local NodePool* of_this_thread = nullptr;

 private:
  struct Free {
    void operator()(u8* slab) const { std::free(slab); }
  };

  [[gnu::noinline]] void grow() {
    u8* slab = slabs_.emplace_back(static_cast<u8*>(std::aligned_alloc(kSlabBytes, kSlabBytes))).get();
    if (!slab) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (slabs_.size() > 1) madvise(slab, kSlabBytes, MADV_HUGEPAGE);  // a join hops all over them
#endif
    *reinterpret_cast<NodePool**>(slab) = this;
    next_ = slab + kCellBytes;
    end_ = slab + kSlabBytes / kCellBytes * kCellBytes;
  }

  std::vector<std::unique_ptr<u8, Free>> slabs_;
  void* free_ = nullptr;
  u8 *next_ = nullptr, *end_ = nullptr;
};

class Clock {
 public:
  Clock() = default;
  Clock(const Clock& other) : node_(other.node_) {
    if (!node_) return;
    if (Concurrency::on()) std::atomic_ref(node_->users).fetch_add(1, std::memory_order_relaxed);
    else ++node_->users;
  }
  Clock(Clock&& other) noexcept : node_(std::exchange(other.node_, nullptr)) {}
  Clock& operator=(Clock other) noexcept {
    std::swap(node_, other.node_);
    return *this;
  }
  [[gnu::always_inline]] ~Clock() {
    if (node_) release(node_);
  }

  explicit operator bool() const { return node_; }
  bool operator==(const Clock& other) const { return node_ == other.node_; }
  // Equal only for the same clock, even after the other has been freed.
  u64 serial() const { return node_ ? node_->serial : 0; }
  // 0 when nothing is known of the actor.
  inline u32 time_of(u64 actor) const;
  // The lanes of a warp whose agent is known up to `time`.
  inline Mask lanes_at(u32 block, u32 warp, Agent agent, u32 time) const;
  // The entries of one family alone.
  inline Clock only(actor::Family family) const;

 private:
  friend class Clocks;
  struct Node;
  struct Header {
    u64 key, serial;  // a branch's key is the prefix of its subtree, then a one at the bit it tests
    u32 users, time;  // a leaf has a time above 0, which says no more than that if it is a Pack
    u64 tested_bit() const { return time ? 0 : key & -key; }
  };
  struct Pack;
  explicit Clock(Header* node) : node_(node) {}
  inline const Node& node() const;
  inline const Pack& pack() const;
  [[gnu::always_inline]] static inline void release(Header* node);
  [[gnu::noinline]] static inline void destroy(Header* node);
  Header* node_ = nullptr;
};

struct Clock::Node : Header {
  Clock zero, one;
  Mask lanes_at(u32 least) const {
    if (time) return time >= least ? actor::lanes_of(key) : 0;
    return zero.node().lanes_at(least) | one.node().lanes_at(least);
  }
};

struct Clock::Pack : Header {
  std::array<u32, actor::kPack> times;
};

const Clock::Node& Clock::node() const { return *static_cast<const Node*>(node_); }
const Clock::Pack& Clock::pack() const { return *static_cast<const Pack*>(node_); }

void Clock::release(Header* node) {
  const bool last =
      Concurrency::on() ? std::atomic_ref(node->users).fetch_sub(1, std::memory_order_acq_rel) == 1 : !--node->users;
  if (last) destroy(node);
}

void Clock::destroy(Header* node) {
  static_assert(sizeof(Node) == NodePool::kCellBytes && sizeof(Pack) == NodePool::kCellBytes);
  if (!node->time) static_cast<Node*>(node)->~Node();
  NodePool::give_back(node);
}

u32 Clock::time_of(u64 actor) const {
  if (!node_) return 0;
  const Clock* at = this;
  while (!at->node_->time) at = actor & at->node_->tested_bit() ? &at->node().one : &at->node().zero;
  if (at->node_->key != actor::leaf_of(actor)) return 0;
  return actor::is_packed(actor) ? at->pack().times[actor % actor::kPack] : at->node_->time;
}

Mask Clock::lanes_at(u32 block, u32 warp, Agent agent, u32 time) const {
  if (!node_) return 0;
  const u64 key = actor::lanes(block, warp, agent);
  const Clock* at = this;
  while (at->node_->tested_bit() >> actor::kRunBits)
    at = key & at->node_->tested_bit() ? &at->node().one : &at->node().zero;
  return (at->node_->key ^ key) >> actor::kRunBits ? 0 : at->node().lanes_at(time);
}

Clock Clock::only(actor::Family family) const {
  const u64 key = family << actor::kFamilyShift;
  const Clock* at = this;
  while (*at && at->node_->tested_bit() >> actor::kFamilyShift)
    at = key & at->node_->tested_bit() ? &at->node().one : &at->node().zero;
  return *at && at->node_->key >> actor::kFamilyShift == family ? *at : Clock();
}

// Makes and joins clocks, and remembers recent joins: the lanes of a warp mostly repeat one.
class Clocks {
 public:
  static constexpr u32 kMaxThreads = 64;

  // Each host thread of a run has one, with a number of its own. The pools must outlive all the run's clocks.
  Clocks(NodePool& pool, u32 thread) : pool_(pool), serial_(thread) {}

  // Move the clock in, and the nodes that it alone holds are changed in place.
  Clock with(Clock clock, u64 actor, u32 time) {
    if (clock.time_of(actor) >= time) return clock;
    for (Clock* at = &clock;;) {
      const bool under = *at && std::bit_floor(at->node_->key ^ actor) <= at->node_->tested_bit();
      if (!under || (at->node_->time && actor::is_packed(actor))) return *at = join(*at, leaf(actor, time)), clock;
      const Clock::Node& old = at->node();
      if (std::atomic_ref(at->node_->users).load(std::memory_order_acquire) > 1)
        *at = make(old.key, old.time, old.zero, old.one);
      else at->node_->serial = serial_ += kMaxThreads;
      Clock::Node& own = *static_cast<Clock::Node*>(at->node_);
      if (own.time) return own.time = time, clock;
      at = actor & own.tested_bit() ? &own.one : &own.zero;
    }
  }

  void add(Clock& to, const Clock& more) {
    if (!more || to == more) return;
    const Clock::Header& root = *more.node_;
    to = root.time && to && !actor::is_packed(root.key) ? with(std::move(to), root.key, root.time) : join(to, more);
  }

  // Whether `b` would add nothing to `a`.
  bool covers(const Clock& a, const Clock& b) {
    if (!a || !b) return !b;
    return b.node_->key >> actor::kFamilyShift == actor::kLaunches && !(b.node_->tested_bit() >> actor::kFamilyShift)
               ? covers_launches(a, b)
               : join(a, b) == a;
  }

  Clock join(const Clock& a, const Clock& b) {
    if (!b || a == b) return a;
    if (!a) return b;
    // To remember a small join would cost more than to repeat it, and would keep its nodes out of the cache.
    const u64 width = std::min(a.node_->tested_bit(), b.node_->tested_bit());
    if (width < u64{1} << actor::kBlockShift) return merge(a, b);
    const Pair pair{a.serial(), b.serial()};
    Memo& memo = recent_[PairHash{}(pair) % kRecent];
    if (memo.pair == pair) return memo.result;
    Clock result = costly_join(pair, a, b);
    memo = {pair, result};
    return result;
  }

  // The join of the clocks that `look_up` gives for the times of `clock`. `table` tells one `look_up` from another.
  template <class F>
  Clock expand(const Clock& clock, u32 table, const F& look_up) {
    if (!clock || clock.node_->time) return clock ? look_up(clock.node_->time) : Clock();
    const Pair pair{clock.serial(), ~u64(table)};
    if (const Memo& memo = recent_[PairHash{}(pair) % kRecent]; memo.pair == pair) return memo.result;
    Clock result = join(expand(clock.node().zero, table, look_up), expand(clock.node().one, table, look_up));
    recent_[PairHash{}(pair) % kRecent] = {pair, result};
    return result;
  }

  // Without the entries of the actors that `drops` is true of.
  template <class F>
  Clock without(const Clock& clock, F&& drops) {
    if (!clock || clock.node_->time) return clock && drops(clock.node_->key) ? Clock() : clock;
    Clock zero = without(clock.node().zero, drops), one = without(clock.node().one, drops);
    if (!zero || !one) return zero ? zero : one;
    return rebuilt(clock, std::move(zero), std::move(one));
  }

 private:
  using Pair = std::pair<u64, u64>;
  struct PairHash {
    size_t operator()(const Pair& pair) const { return mix(std::rotl(pair.first, 32) ^ pair.second); }
  };
  struct Memo {
    Pair pair;
    Clock result;
  };

  // Every thread of a launch joins the same large clocks of earlier launches. Were those joins forgotten
  // among the many small ones, each would be built anew, and so would every join that follows from it.
  Clock costly_join(const Pair& pair, const Clock& a, const Clock& b) {
    if (const auto found = costly_.empty() ? costly_.end() : costly_.find(pair); found != costly_.end())
      return found->second;
    const u64 before = steps_;
    Clock result = merge(a, b);
    if (steps_ - before >= kCostlySteps) {
      if (costly_.size() >= kCostlyJoins) costly_.clear();
      costly_.emplace(pair, result);
    }
    return result;
  }

  Clock make(u64 key, u32 time, Clock zero, Clock one) {
    return Clock(new (pool_.take())
                     Clock::Node{{key, serial_ += kMaxThreads, 1, time}, std::move(zero), std::move(one)});
  }

  Clock make_pack(u64 key, const std::array<u32, actor::kPack>& times) {
    return Clock(new (pool_.take()) Clock::Pack{{key, serial_ += kMaxThreads, 1, 1}, times});
  }

  Clock leaf(u64 actor, u32 time) {
    if (!actor::is_packed(actor)) return make(actor, time, {}, {});
    std::array<u32, actor::kPack> times{};
    times[actor % actor::kPack] = time;
    return make_pack(actor::leaf_of(actor), times);
  }

  // Such clocks are small, and every word of a mailbox carries one. This makes no node.
  static bool covers_launches(const Clock& a, const Clock& b) {
    if (a == b) return true;
    const Clock::Header &x = *a.node_, &y = *b.node_;
    const u64 x_bit = x.tested_bit(), y_bit = y.tested_bit();
    if (y_bit > x_bit || std::bit_floor(x.key ^ y.key) > x_bit) return false;
    if (x_bit > y_bit) return covers_launches(y.key & x_bit ? a.node().one : a.node().zero, b);
    if (x.time) return std::ranges::equal(a.pack().times, b.pack().times, std::greater_equal());
    return covers_launches(a.node().zero, b.node().zero) && covers_launches(a.node().one, b.node().one);
  }

  Clock merge_packs(const Clock& a, const Clock& b) {
    const auto &x = a.pack().times, &y = b.pack().times;
    std::array<u32, actor::kPack> times;
    for (size_t i = 0; i < actor::kPack; ++i) times[i] = std::max(x[i], y[i]);
    return times == x ? a : times == y ? b : make_pack(a.node_->key, times);
  }

  Clock rebuilt(const Clock& branch, Clock zero, Clock one) {
    const Clock::Node& old = branch.node();
    return zero == old.zero && one == old.one ? branch : make(old.key, 0, std::move(zero), std::move(one));
  }

  // `inner` lies wholly under one side of `outer`.
  Clock nested(const Clock& outer, const Clock& inner, bool outer_first) {
    const Clock::Node& node = outer.node();
    auto joined = [&](const Clock& side) { return outer_first ? join(side, inner) : join(inner, side); };
    if (inner.node_->key & node.tested_bit()) return rebuilt(outer, node.zero, joined(node.one));
    return rebuilt(outer, joined(node.zero), node.one);
  }

  // Returns `a` itself when `b` adds nothing to it.
  Clock merge(const Clock& a, const Clock& b) {
    const Clock::Header &x = *a.node_, &y = *b.node_;
    ++steps_;
    const u64 x_bit = x.tested_bit(), y_bit = y.tested_bit(), differing = std::bit_floor(x.key ^ y.key);
    if (differing > std::max(x_bit, y_bit)) {
      const u64 key = (x.key & -differing) | differing;
      return x.key & differing ? make(key, 0, b, a) : make(key, 0, a, b);
    }
    if (x_bit > y_bit) return nested(a, b, true);
    if (y_bit > x_bit) return nested(b, a, false);
    if (x.time) return actor::is_packed(x.key) ? merge_packs(a, b) : y.time > x.time ? b : a;
    Clock zero = join(a.node().zero, b.node().zero), one = join(a.node().one, b.node().one);
    const bool is_a = zero == a.node().zero && one == a.node().one;
    return rebuilt(is_a ? a : b, std::move(zero), std::move(one));
  }

  static constexpr u64 kRecent = 1 << 12, kCostlySteps = 256, kCostlyJoins = 1 << 18;
  NodePool& pool_;
  u64 serial_, steps_ = 0;
  std::vector<Memo> recent_{kRecent};
  std::unordered_map<Pair, Clock, PairHash> costly_;
};

}  // namespace ws
