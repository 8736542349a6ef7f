#include "special_registers.h"

namespace ws {

void SpecialRegisters::read(const Execution& exec) const {
  const Block& block = exec.block();
  const Launch& launch = exec.launch();
  const Dims& cluster = block.cluster->size;
  const Special which = Special(exec.in.form);
  auto value_in = [&](int lane) -> u32 {
    if (which < Special::ClusterCtarank) {
      const int axis = int(which) % 3;
      const u32 thread = exec.warp.thread(lane), x = launch.block[0], y = launch.block[1];
      switch (Special(int(which) - axis)) {
        case Special::TidX: return axis == 0 ? thread % x : axis == 1 ? thread / x % y : thread / x / y;
        case Special::NtidX: return launch.block[axis];
        case Special::CtaidX: return block.index[axis];
        case Special::NctaidX: return launch.grid[axis];
        case Special::ClusteridX: return block.index[axis] / cluster[axis];
        case Special::NclusteridX: return launch.grid[axis] / cluster[axis];
        case Special::ClusterCtaidX: return block.index[axis] % cluster[axis];
        default: return cluster[axis];
      }
    }
    switch (which) {
      case Special::ClusterCtarank: return block.cluster_rank;
      case Special::ClusterNctarank: return u32(volume(cluster));
      case Special::Laneid: return lane;
      case Special::Warpid: return exec.warp.index;
      case Special::Smid: return block.sm;
      case Special::Nsmid: return sms_;
      case Special::DynamicSmemSize: return launch.dynamic_shared;
      case Special::TotalSmemSize: return launch.dynamic_shared + launch.kernel->static_shared;
      case Special::Clock: return u32(launch.traced ? block.instructions : budget_.instructions());
      case Special::Activemask: return exec.lanes;
      case Special::LanemaskEq: return bit(lane);
      case Special::LanemaskLt: return bit(lane) - 1;
      case Special::LanemaskLe: return bit(lane) * 2 - 1;
      case Special::LanemaskGt: return ~(bit(lane) * 2 - 1);
      default: return ~(bit(lane) - 1);
    }
  };
  Lanes value;
  if (which == Special::TidX && volume(launch.block) == launch.block[0])
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = exec.warp.thread(lane);
  else if (which > Special::TidZ && which != Special::Laneid && which < Special::LanemaskEq)
    std::ranges::fill(value.v, value_in(0));
  else
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = value_in(lane);
  exec.warp.write(exec.in.d[0], exec.lanes, value);
}

}  // namespace ws
