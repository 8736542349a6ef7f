// What threads know to have happened before them.
#pragma once

#include "clock.h"
#include "program.h"

namespace ws {

constexpr int kScopes = 4;  // Cta to Sys
constexpr int level(Scope scope) { return int(scope) - 1; }

// What one thread has synchronized with.
struct Knowledge {
  Clock known;                          // happened before this thread's next access
  std::array<Clock, kScopes> observed;  // seen through relaxed reads; an acquire fence makes it known
  std::array<Clock, kScopes> released;  // covered by a release fence; a relaxed write passes it on
  Clock loose;                          // was executed earlier, by a barrier too weak to make its writes visible

  // The end of a launch acts as a fence: any relaxed write passes on what came before it.
  static Knowledge after_launch(const Clock& end) {
    Knowledge knowledge{end, {}, {}, {}};
    knowledge.released[level(Scope::Gpu)] = knowledge.released[level(Scope::Sys)] = end;
    return knowledge;
  }

  bool operator==(const Knowledge&) const = default;

  bool has_seen(u64 actor, u32 time) const { return known.time_of(actor) >= time || loose.time_of(actor) >= time; }
  // A dependency wait makes the launch before visible to the whole grid, so any barrier after it will do.
  bool follows(u64 launch) const { return has_seen(launch, 1); }

  void join(Clocks& clocks, const Knowledge& other) {
    clocks.add(known, other.known);
    clocks.add(loose, other.loose);
    for (int i = 0; i < kScopes; ++i) {
      clocks.add(observed[i], other.observed[i]);
      clocks.add(released[i], other.released[i]);
    }
  }
};

// The knowledge of a warp's lanes: one copy for each set of lanes that have learnt the same.
class WarpKnowledge {
 public:
  bool uniform() const { return sets_.empty(); }
  const Knowledge& of(int lane) const { return uniform() ? common_ : sets_[set_of_[lane]].knowledge; }

  Knowledge& own(int lane) { return split(bit(lane)); }

  // Applies a change that does not depend on the lane.
  template <class F>
  void update(Mask lanes, Mask alive, F&& change) {
    if (uniform() && lanes == alive) return change(common_);
    for (Mask rest = lanes; rest;) {
      const Mask some = uniform() ? rest : rest & sets_[set_of_[first_lane(rest)]].lanes;
      rest &= ~some;
      change(split(some));
    }
  }

  void assign(Mask lanes, Mask alive, const Knowledge& knowledge) {
    if (lanes == alive) sets_.clear();
    update(lanes, alive, [&](Knowledge& mine) { mine = knowledge; });
  }

  // Calls `visit` with what each set of these lanes knows, and perhaps with that set.
  template <class F>
  void each(Mask lanes, F&& visit) const {
    auto call = [&](const Knowledge& knowledge, Mask some) {
      if constexpr (std::is_invocable_v<F, const Knowledge&, Mask>) visit(knowledge, some);
      else visit(knowledge);
    };
    if (uniform()) return call(common_, lanes);
    for (const Set& set : sets_)
      if (set.lanes & lanes) call(set.knowledge, set.lanes & lanes);
  }

 private:
  struct Set {
    Mask lanes;
    Knowledge knowledge;
  };

  // Makes a set of these lanes, which are all in one.
  Knowledge& split(Mask lanes) {
    if (uniform()) {
      sets_.push_back({kAllLanes, std::exchange(common_, {})});
      set_of_.fill(0);
    }
    Set& old = sets_[set_of_[first_lane(lanes)]];
    if (old.lanes == lanes) return old.knowledge;
    old.lanes &= ~lanes;
    each_lane(lanes, [&](int lane) { set_of_[lane] = u8(sets_.size()); });
    return sets_.emplace_back(Set{lanes, old.knowledge}).knowledge;
  }

  Knowledge common_;
  std::vector<Set> sets_;
  std::array<u8, kLanes> set_of_{};
};

}  // namespace ws
