#include "placement.h"

#include <numeric>

namespace ws {
namespace {

constexpr u32 kBlocks = 32, kWarps = 64, kRegisters = 1 << 16, kColumns = 512;  // of an SM

u32 groups_of(u32 first, u32 count) {
  return u32((u64{1} << count / Placement::kColumnsAGroup) - 1) << first / Placement::kColumnsAGroup;
}

}  // namespace

Placement::Placement(const std::vector<Layout>& layouts) {
  for (const Layout& gpcs : layouts)
    cards_.push_back({gpcs, std::vector<Sm>(std::accumulate(gpcs.begin(), gpcs.end(), 0u))});
  columns_.resize(cards_[0].sms.size());
}

// An SM changes its carveout only while it is idle.
bool Placement::Sm::has_room(const Needs& needs) const {
  const Footprint& more = needs.footprint;
  return !blocks || (blocks < kBlocks && warps + needs.warps <= kWarps && registers + more.registers <= kRegisters &&
                     shared_bytes + more.shared_bytes <= carveout && !(permit_taken && needs.permit));
}

// The emptiest SMs go first, so that as many clusters fit as the GPCs can hold.
std::vector<u16> Placement::find_room(const Needs& needs, u32 blocks) const {
  std::vector<u16> found;
  std::vector<u32> free, best;  // an SM's blocks in the high half, and its number in the low
  for (const Card& card : cards_) {
    best.clear();
    u32 first = 0;
    for (const u32 size : card.gpcs) {
      free.clear();
      for (u32 sm = first; sm < first + size; ++sm)
        if (card.sms[sm].has_room(needs)) free.push_back(card.sms[sm].blocks << 16 | sm);
      first += size;
      if (free.size() < blocks) continue;
      std::partial_sort(free.begin(), free.begin() + blocks, free.end());
      if (best.empty() || free[blocks - 1] < best.back()) best.assign(free.begin(), free.begin() + blocks);
      if (!(best.back() >> 16)) break;
    }
    if (best.empty()) return {};
    for (const u32 sm : best) found.push_back(u16(sm));
  }
  return found;
}

void Placement::count(const Needs& needs, std::span<const u16> sms, int sign) {
  for (size_t i = 0; i < sms.size(); ++i) {
    Sm& sm = cards_[i * cards_.size() / sms.size()].sms[sms[i]];
    if (!sm.blocks) sm.carveout = needs.footprint.carveout;
    sm.blocks += sign;
    sm.warps += sign * needs.warps;
    sm.registers += sign * needs.footprint.registers;
    sm.shared_bytes += sign * needs.footprint.shared_bytes;
    sm.permit_taken |= sign > 0 && needs.permit;
  }
}

std::optional<u32> Placement::take_columns(u32 sm, u32 other, u32 count) {
  const std::lock_guard held(lock_);
  for (u32 first = 0; first + count <= kColumns; first += kColumnsAGroup) {
    if ((columns_[sm] | columns_[other]) & groups_of(first, count)) continue;
    for (const u32 each : {sm, other}) columns_[each] |= groups_of(first, count);
    return first;
  }
  return std::nullopt;
}

void Placement::free_columns(u32 sm, u32 first, u32 count) {
  const std::lock_guard held(lock_);
  columns_[sm] &= ~groups_of(first, count);
}

void Placement::return_permit(std::span<const u16> sms, u32 cluster_rank) {
  const std::lock_guard held(lock_);
  for (size_t card = 0; card < cards_.size(); ++card)
    cards_[card].sms[sms[card * sms.size() / cards_.size() + cluster_rank]].permit_taken = false;
}

}  // namespace ws
