#include "tensor_maps.h"

namespace ws {

Place TensorMaps::locate(const Execution& exec, int operand, Action role) {
  const Space space = exec.in.op == Op::MapReplace ? exec.in.space : Space::Generic;
  return memory_.locate(exec, space, wide_scalar(findings_, exec, operand), TensorMap::kBytes, 64, role);
}

// Lanes that make the same change to the same map make it as one.
void TensorMaps::replace(const Execution& exec) {
  each_alike(exec, [&](const Execution& some) {
    const Place place = locate(some, 0, Action::Write);
    const u64 value = wide_scalar(findings_, some, 2);
    const Stamp stamp{some.lanes == kAllLanes ? Agent::Together : Agent::Thread};
    Sweep(memory_, some, place, Action::Write, stamp).touch(place.offset, TensorMap::kBytes);
    TensorMap::replace(place.data(), MapField(exec.in.form), exec.in.target, value);
  });
  memory_.note_change();
}

void TensorMaps::copy_and_release(const Execution& exec) {
  const Place to = locate(exec, 0, Action::Write);
  const Place from =
      memory_.locate(exec, Space::Shared, scalar(findings_, exec, 2), TensorMap::kBytes, 64, Action::Read);
  Sweep(memory_, exec, from, Action::Read, {Agent::Together}).touch(from.offset, TensorMap::kBytes);
  Sweep(memory_, exec, to, Action::Write, {Agent::Together}).touch(to.offset, TensorMap::kBytes);
  // A map's second half means nothing, and kernels need not write it.
  if (any_set(&from.region->unwritten[from.offset], TensorMap::kBytes / 2))
    findings_.report(Problem::Unwritten, {exec.site(Action::CopyOf)}, from.region->at(from.offset));
  std::memmove(to.data(), from.data(), TensorMap::kBytes);
  if (!to.region->unwritten.empty()) clear_flags(&to.region->unwritten[to.offset], TensorMap::kBytes);
  order_.release_tensor_maps(exec);
  memory_.note_change();
}

void TensorMaps::acquire(const Execution& exec) {
  each_alike(exec, [&](const Execution& some) {
    const Place place = locate(some, 0, Action::Read);
    if (!place.region->is_buffer()) return;
    races_.acquire_tensor_map({some, *place.region, nullptr, nullptr, 0, Action::Read, {}}, place.offset);
  });
}

void TensorMaps::use(const Execution& exec, const Place& map, Stamp completion) {
  Sweep sweep(memory_, exec, map, Action::Read, {Agent::BulkRead, false, completion.channel, completion.time, true});
  sweep.touch(map.offset, TensorMap::kBytes);
  if (map.region->is_buffer()) races_.check_tensor_map(sweep.access(), map.offset);
}

}  // namespace ws
