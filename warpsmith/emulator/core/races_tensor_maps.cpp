// The rule between the generic and the tensormap proxy. An SM caches the tensor maps that it has used, and only an
// acquiring fence in the same block makes it read one again.
#include "races.h"
#include "tensor_map.h"

namespace ws {

struct BlockTensorMaps {
  struct Acquired {
    u64 contents;             // a hash of the last writes at that time
    std::vector<u32> fences;  // records
  };
  std::map<std::pair<const Region*, u64>, Acquired> by_place;
};

// Calls `visit` with the last write to each part of the map that a kernel has written.
template <class F>
void Races::each_tensor_map_write(const Access& access, u64 offset, F&& visit) {
  if (access.region.pages.empty()) return;
  Cursor cursor = access.region.cursor();
  History last;
  for (u64 place = offset + access.region.skew(), end = place + TensorMap::kBytes; place < end;) {
    const Page& page = cursor.seek(place, 4);
    const History write = page.cells[Cursor::cell_of(page, place)].write;
    if (write && write != last) visit(last = write);
    place += u64{1} << page.cell_shift;
  }
}

void Races::acquire_tensor_map(const Access& access, u64 offset) {
  const Knowledge& mine = access.warp.knowledge.of(first_lane(access.lanes));
  const Clock released = order_.behind_proxy_fences(mine.known, Crossing::TensorMap);
  u64 contents = 0;
  bool fresh = true;
  each_tensor_map_write(access, offset, [&](History write) {
    const Record& record = records_[write.head()];
    contents = mix(contents + write.packed) | 1;
    fresh &= mine.follows(actor::launch(launch_of(record).id)) ||
             !unknown_to(released, record, std::rotl(record.lanes, write.anchor()));
  });
  if (!fresh) return;
  auto& acquired = access.block().tensor_maps.get().by_place[{&access.region, offset}];
  if (std::exchange(acquired.contents, contents) != contents) acquired.fences.clear();
  acquired.fences.push_back(make_record(access, 0, access.lanes));
}

void Races::check_tensor_map(const Access& access, u64 offset) {
  const int lane = first_lane(access.lanes);
  u64 contents = 0;
  History recent;  // a write that did not come before the launch
  each_tensor_map_write(access, offset, [&](History write) {
    contents = mix(contents + write.packed) | 1;
    if (!access.launch().start.time_of(actor::launch(launch_of(records_[write.head()]).id))) recent = write;
  });
  if (!contents && access.region.has(kNew)) return;
  const auto& acquired = access.block().tensor_maps.get().by_place[{&access.region, offset}];
  auto comes_before = [&](u32 fence) {
    return unordered(access, lane, records_[fence], records_[fence].lanes) != records_[fence].lanes;
  };
  if (acquired.contents == contents && std::ranges::any_of(acquired.fences, comes_before)) return;
  const Site use = access.site(Action::Uses);
  if (!recent)
    return findings_.report(contents ? Problem::TensorMapFromLaunch : Problem::TensorMapUnfenced, {use},
                            access.region.at(offset));
  const Record& write = records_[recent.head()];
  findings_.report(Problem::TensorMapStale, {site(write, std::rotl(write.lanes, recent.anchor()), Action::Write), use},
                   access.region.at(offset));
}

}  // namespace ws
