#include "timing_memory.h"

#include <cmath>

namespace ws::timing {
namespace {

// A line's latency in HBM, less the mean, in units of the spread. It is exponential, so the last of n lines comes about
// log(n) units late. It depends on the address alone, so that no edit of a kernel draws other lots.
float lateness(u32 line) {
  static const auto quantiles = [] {
    std::array<float, 256> table;
    for (size_t i = 0; i < table.size(); ++i) table[i] = float(-std::log((double(i) + 0.5) / table.size()) - 1);
    return table;
  }();
  return quantiles[mix(line + 1) >> 56];
}

}  // namespace

void Uncore::insert(bool evict_first) {
  constexpr u32 kLine = u32((1 << kLineShift) / kBytesATick);
  ages_[true] += kLine;
  ages_[false] += evict_first ? u32(kLine * c_.evict_first_pressure + 0.5) : kLine;
}

// The L2 has two partitions. An SM reaches a line of the far one through a copy in its own.
void Uncore::add(Lines& lines, const Span& span, bool reads, bool writes, Policy policy, std::optional<bool> side) {
  sectors_ += std::popcount(span.sectors);
  Line* const line = lines.find(span.buffer, span.line);
  if (!line) return;
  // Sets fill unevenly, so some lines go long before the whole cache has turned over.
  const u32 hash = span.line * 0x9E3779B9u;
  const double room = c_.l2_bytes * (0.75 + 0.5 * 0x1p-32 * hash);
  // Evict-last protects a line only in a part of the L2 that the host has set aside, and vLLM sets none aside.
  const bool first = policy == Policy::EvictFirst;
  if (!line->valid || (ages_[line->evict_first] - line->used) * kBytesATick >= room) *line = {}, insert(first);
  if (side && *side != (std::popcount(span.line >> 5) & 1)) {
    if (!line->copied) insert(first);
    crossing_ += std::popcount(u32(span.sectors & ~line->copied));
    line->copied |= span.sectors;
  }
  line->evict_first = first;
  line->used = ages_[first];
  if (reads) {
    const u32 wanted = span.sectors & ~line->valid;
    const u32 fetched = (wanted | (wanted & 5) << 1 | (wanted & 10) >> 1) & ~line->valid;  // HBM gives 64 bytes
    if (fetched) filled_.push_back(line), latest_ = std::max(latest_, lateness(span.line));
    missing_ += std::popcount(fetched);
    line->valid |= fetched;
    ready_ = std::max<double>(ready_, line->ready);
  }
  if (writes) {
    dirtied_ += std::popcount(u32(span.sectors & ~line->dirty));
    line->dirty |= span.sectors;
    line->valid |= span.sectors;
  }
}

// Short of saturation, requests still meet in banks and channels: they wait as in a queue with random arrivals.
double Uncore::fetch(double now, double cycles) {
  constexpr double kMemory = 2000, kMostLoad = 0.9;
  const double passed = std::max(now - last_fetch_, 0.0);
  last_fetch_ += passed;
  load_ *= kMemory / (kMemory + passed);
  const double load = std::min(load_ / kMemory, kMostLoad);
  load_ = std::min(load_ + cycles, kMemory);
  wait_ = std::max(c_.hbm_queue * load / (1 - load), wait_ - passed / 2);  // so that idling never pays
  return std::max(hbm_.take(now, cycles), now + wait_);
}

Uncore::Served Uncore::serve(double now, bool delivers, Traffic& traffic) {
  double queued = delivers ? l2_.take(now, sectors_ * c_.l2_rate) : now;
  if (crossing_) queued = std::max(queued, bridge_.take(now, crossing_ * c_.l2_bridge_rate));
  double at_l2 = std::max(queued, ready_);
  if (missing_) {
    const double fetched = fetch(now, missing_ * c_.hbm_rate),
                 arrived = fetched + c_.dram - c_.l2 + latest_ * c_.dram_spread;
    for (Line* line : filled_) line->ready = float(arrived);
    queued = std::max(queued, fetched);
    at_l2 = std::max(at_l2, arrived);
  }
  // A write is done once it is in the L2, but that can run only so far ahead of HBM.
  if (dirtied_) {
    queued =
        std::max(queued, fetch(now, dirtied_ * c_.hbm_write_rate) - c_.l2_bytes / 4 / kSectorBytes * c_.hbm_write_rate);
    at_l2 = std::max(at_l2, queued);
  }
  traffic.hbm_read += missing_;
  traffic.hbm_written += dirtied_;
  filled_.clear();
  sectors_ = crossing_ = missing_ = dirtied_ = 0;
  ready_ = 0;
  latest_ = -1;
  return {at_l2, queued - now};
}

double Uncore::contend(u64 line, double now, double cycles) {
  Hot& hot = hot_[line % hot_.size()];
  if (std::exchange(hot.line, line) != line) hot.queue = {};
  return hot.queue.take(now, cycles);
}

double Uncore::send(double now, u32 sectors, Traffic& traffic) {
  traffic.nvlink += sectors;
  return nvlink_.take(now, sectors * c_.nvlink_rate);
}

double Uncore::stream(double now, u64 bytes, Traffic& traffic) {
  traffic.hbm_read += bytes / kSectorBytes;
  for (u32& age : ages_) age += u32(1.5 * double(bytes) / kBytesATick);
  return hbm_.take(now, double(bytes / kSectorBytes) * c_.hbm_rate);
}

}  // namespace ws::timing
