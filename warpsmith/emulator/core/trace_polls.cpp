#include "trace_polls.h"

#include <algorithm>
#include <unordered_map>

namespace ws {
namespace {

// For each try, the one that makes it again; tries.size() if none does. Lanes that have what they wait for leave a
// poll, so that can be the next with any of its lanes, if the others never ask again.
std::vector<size_t> repeats_of(std::span<const Try> tries) {
  const size_t count = tries.size();
  std::vector<size_t> again(count);
  std::unordered_map<u64, size_t> later;
  std::unordered_map<u32, std::array<const Try*, kLanes>> later_by_pc;
  for (size_t i = count; i--;) {
    const Try& own = tries[i];
    again[i] = std::exchange(later.try_emplace(own.asked, count).first->second, i);
    auto& by_lane = later_by_pc[own.pc];
    size_t rest = 0;
    each_lane(own.lanes, [&](int lane) {
      if (const Try* next = std::exchange(by_lane[lane], &own))
        rest = std::max(rest, next->places[lane] == own.places[lane] ? size_t(next - tries.data()) : count);
    });
    if (again[i] == count && rest) again[i] = rest;
  }
  return again;
}

}  // namespace

size_t drop_failed_polls(std::vector<TraceEntry>& entries, std::span<const Try> tries, std::span<const Instr> code,
                         std::span<Counters> counters, Flow& flow) {
  const size_t count = tries.size();
  const std::vector<size_t> again = repeats_of(tries);
  std::vector<size_t> last(count);
  // Of the tries from each on: the first that is never made again, and the first that will find something new.
  std::vector<size_t> next_kept(count + 1, count), next_failed(count + 1, count);
  for (size_t i = count; i--;) {
    last[i] = again[i] == count ? i : last[again[i]];
    next_kept[i] = again[i] == count ? i : next_kept[i + 1];
    next_failed[i] = tries[last[i]].found != tries[i].found ? i : next_failed[i + 1];
  }

  const auto has = [&](Flag flag, size_t first, size_t end) {
    return std::any_of(entries.begin() + tries[first].run, entries.begin() + tries[end].run,
                       [&](const TraceEntry& entry) { return code[entry.pc].has(flag); });
  };
  // Where the tries end that can go with this one; at itself if it must stay.
  const auto end_of_failure = [&](size_t i) {
    if (again[i] == count || (i && tries[i - 1].run == tries[i].run)) return i;
    if (next_kept[i] >= again[i] && next_failed[i] < again[i] && !has(Flag::Progresses, i, again[i])) return again[i];
    size_t end = i;
    while (end < count && tries[end].run == tries[i].run && next_failed[end] == end) ++end;
    return end == count || tries[end].run == tries[i].run || has(Flag::Computes, i, end) ? i : end;
  };

  size_t to = tries[0].run, from = to;
  for (size_t i = 0; i < count;) {
    const size_t next = end_of_failure(i);
    if (next == i) {
      ++i;
      continue;
    }
    // The last try waits for what the lanes that left have found.
    for (size_t k = i; k < next; ++k)
      if (tries[k].lanes & ~tries[again[k]].lanes)
        flow.add_found(entries[tries[last[k]].entry].amount, entries[tries[k].entry].amount);
    while (from < tries[i].run) entries[to++] = entries[from++];
    u64 slept = 0;
    for (; from < tries[next].run; ++from) slept += entries[from].kind == TraceEntry::Other ? entries[from].amount : 0;
    for (; i < next; ++i) counters[tries[i].pc].poll_sleep_ns = std::max(counters[tries[i].pc].poll_sleep_ns, slept);
  }
  entries.erase(entries.begin() + to, entries.begin() + from);
  return from - to;
}

}  // namespace ws
