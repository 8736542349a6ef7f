#include "register_pool.h"

namespace ws {

// For each thread of each warp. 0 stands for the count at the launch.
struct BlockRegisters {
  std::array<i64, kLanes> held{};
};

// Where the manual is silent this is generous: the pool has room for whole warpgroups, and an exit gives back.
bool RegisterPool::resize(const Execution& exec) {
  Block& block = exec.block();
  auto& held = block.registers.get().held;
  const i64 at_launch = (exec.launch().thread_registers + 7) / 8 * 8, wanted = exec.in.offset;
  auto count = [&](int warp) { return held[warp] ? held[warp] : at_launch; };
  i64 free = (i64(block.warps.size()) + 3) / 4 * 4 * at_launch;
  each_lane(block.live_warps, [&](int warp) { free -= count(warp); });
  if (wanted - count(exec.warp.index) > free) return false;
  held[exec.warp.index] = wanted;
  memory_.note_change();
  return true;
}

}  // namespace ws
