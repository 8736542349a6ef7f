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

  // A dependency wait makes the launch before visible to the whole grid, so any barrier after it will do.
  bool follows(u64 launch) const { return known.time_of(launch) || loose.time_of(launch); }

  void join(Clocks& clocks, const Knowledge& other) {
    clocks.add(known, other.known);
    clocks.add(loose, other.loose);
    for (int i = 0; i < kScopes; ++i) {
      clocks.add(observed[i], other.observed[i]);
      clocks.add(released[i], other.released[i]);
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
    Knowledge before, after;  // neighbouring lanes mostly know the same
    each_lane(lanes, [&](int lane) {
      Knowledge& mine = own(lane);
      if (lane != first_lane(lanes) && mine == before) return void(mine = after);
      if (!std::has_single_bit(lanes)) before = mine;
      change(mine);
      if (!std::has_single_bit(lanes)) after = mine;
    });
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
