#include "hints.h"

#include "tensor_map.h"

namespace ws {
namespace {

u64 address_in(const Execution& exec, int lane) { return exec.source(0)[lane] | u64(exec.source(1)[lane]) << 32; }

}  // namespace

void Hints::prefetch(const Execution& exec) {
  u64 total = 0;
  each_lane(exec.lanes, [&](int lane) { total += exec.source(2)[lane]; });
  budget_.spend(total / 512);
  budget_.check_instructions(exec, Action::Runs);
  tracer_.begin_copy(exec);
  each_lane(exec.lanes, [&](int lane) {
    const u64 bytes = exec.source(2)[lane], address = address_in(exec, lane);
    tracer_.record_prefetch(exec, exec.in.form ? address : address >> kLineShift << kLineShift, bytes);
  });
  tracer_.end_copy(exec, TraceEntry::Prefetch, total);
}

void Hints::prefetch_box(const Execution& exec) {
  if (!exec.launch().traced) return;
  const int lane = first_lane(exec.lanes);
  const u64 address = address_in(exec, lane), window = address >> kWindowShift;
  const Region* region = window == kParamWindow   ? &exec.launch().param_region
                         : window == kConstWindow ? &exec.launch().const_region
                                                  : buffers_.in(window);
  const u64 offset = address - (window << kWindowShift) - (region ? region->lead : 0);
  if (!region || !region->data || offset > region->size || region->size - offset < TensorMap::kBytes) return;
  const TensorMap map(region->data + offset);
  if (!map.understood || map.rank + 2 > exec.in.ns) return;
  auto origin = [&](u32 i) { return i64(i32(exec.source(2 + i)[lane])); };
  const bool by_rows = exec.in.ns == 7 && map.rank == 2;
  const i64 bits = map.element_bits(), begin = std::max<i64>(origin(0), 0) * bits / 8,
            end = std::min<i64>(origin(0) + map.box[0], i64(map.dims[0])) * bits / 8;
  u64 rows = by_rows ? 4 : 1, total = 0;
  for (u32 i = 1; i < map.rank; ++i) rows = std::min<u64>(rows * map.box[i], 1 << 16);
  tracer_.begin_copy(exec);
  for (u64 row = 0; row < rows && begin < end; ++row) {
    u64 start = map.address;
    bool inside = true;
    for (u64 i = 1, rest = row; i < map.rank; rest /= map.box[i++]) {
      const u64 at = by_rows ? origin(u32(1 + row)) : origin(u32(i)) + rest % map.box[i];
      inside &= at < map.dims[i];
      start += at * map.strides[i];
    }
    if (inside) tracer_.record_prefetch(exec, start + begin, end - begin), total += end - begin;
  }
  tracer_.end_copy(exec, TraceEntry::Prefetch, total);
}

}  // namespace ws
