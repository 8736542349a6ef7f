#include "collectives.h"

#include "floats.h"
#include "operands.h"

namespace ws {
namespace {

enum { kMembers, kA, kB, kC, kOperands };

// The lane that a shuffle reads, or -1 if that is out of range and the lane keeps its own value.
inline int shuffle_source(Collective mode, int lane, u32 b, u32 c) {
  const int exec = b & 31, segment = c >> 8 & 31, base = lane & segment, last = base | (c & 31 & ~segment);
  const bool up = mode == Collective::ShflUp, indexed = mode == Collective::ShflIdx;
  const int added = up ? -exec : mode == Collective::ShflDown ? exec : 0;
  const int flipped = mode == Collective::ShflBfly ? exec : indexed ? exec & ~segment : 0;
  const int source = ((lane & (indexed ? segment : 31)) + added) ^ flipped;
  return (source - last) * (up ? -1 : 1) <= 0 ? source : -1;
}

void butterfly(const Lanes& from, int flipped, Lanes& to) {
  for (int lane = 0; lane < kLanes; lane += 8) {
    Words words = from.eight(lane ^ (flipped & 24));
    if (flipped & 1) words = __builtin_shufflevector(words, words, 1, 0, 3, 2, 5, 4, 7, 6);
    if (flipped & 2) words = __builtin_shufflevector(words, words, 2, 3, 0, 1, 6, 7, 4, 5);
    if (flipped & 4) words = __builtin_shufflevector(words, words, 4, 5, 6, 7, 0, 1, 2, 3);
    to.set(lane, words);
  }
}

u32 combine(Collective mode, u32 a, u32 b) {
  auto as_float = [&](auto pick) { return std::bit_cast<u32>(pick(std::bit_cast<float>(a), std::bit_cast<float>(b))); };
  switch (mode) {
    case Collective::ReduxAdd: return a + b;
    case Collective::ReduxMinU32: return std::min(a, b);
    case Collective::ReduxMaxU32: return std::max(a, b);
    case Collective::ReduxMinS32: return std::min(i32(a), i32(b));
    case Collective::ReduxMaxS32: return std::max(i32(a), i32(b));
    case Collective::ReduxAnd: return a & b;
    case Collective::ReduxOr: return a | b;
    case Collective::ReduxXor: return a ^ b;
    case Collective::ReduxMinF32: return as_float(minimum<float>);
    case Collective::ReduxMaxF32: return as_float(maximum<float>);
    default: {
      const bool unordered = std::isunordered(std::bit_cast<float>(a), std::bit_cast<float>(b));
      return unordered ? 0x7FFFFFFF : as_float(mode == Collective::ReduxMinNan ? minimum<float> : maximum<float>);
    }
  }
}

// The value and the predicate that `lane` gets from anything but a shuffle.
std::pair<u32, bool> agree(Collective mode, int lane, Mask members, const Lanes& a) {
  const Mask set = members & lanes_where([&](int other) { return a[other] & 1; });
  const Mask equal = members & lanes_where([&](int other) { return a[other] == a[lane]; });
  switch (mode) {
    case Collective::VoteAll: return {set == members, false};
    case Collective::VoteAny: return {set != 0, false};
    case Collective::VoteUni: return {set == members || set == 0, false};
    case Collective::VoteBallot: return {set, false};
    case Collective::MatchAny: return {equal, false};
    case Collective::MatchAll: return {equal == members ? members : 0, equal == members};
    case Collective::Elect: return {first_lane(members), lane == first_lane(members)};
    default: {
      u32 total = a[first_lane(members)];
      each_lane(members & (members - 1), [&](int other) { total = combine(mode, total, a[other]); });
      return {total, false};
    }
  }
}

Mask members_of(const Lanes& masks, Mask lanes) {
  Mask members = 0;
  for (int lane = 0; lane < kLanes; ++lane) members |= lanes >> lane & 1 ? masks[lane] : 0;
  return members;
}

}  // namespace

// Nearly every shuffle is of defined values, by the whole warp, with constant operands.
bool Collectives::shuffle_converged(const Execution& exec) {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  const Collective mode = Collective(in.form);
  if (mode == Collective::Sync || mode > Collective::ShflIdx || exec.lanes != kAllLanes) return false;
  if (std::max({in.s[kMembers], in.s[kB], in.s[kC]}) >= 0 || warp.read(in.s[kMembers])[0] != kAllLanes) return false;
  if (in.s[kA] >= 0 && warp.taints[in.s[kA]].lanes()) return false;
  const Lanes& a = warp.read(in.s[kA]);
  const u32 b = warp.read(in.s[kB])[0], c = warp.read(in.s[kC])[0];
  exec.note_convergence();
  Lanes sources, value, predicate;
  if (c == 31 && mode >= Collective::ShflBfly) {
    if (mode == Collective::ShflIdx) std::ranges::fill(value.v, a[b & 31]);
    else butterfly(a, b & 31, value);
    std::ranges::fill(predicate.v, 1);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int source = shuffle_source(mode, lane, b, c);
      predicate[lane] = source >= 0;
      sources[lane] = source >= 0 ? source : lane;
    }
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = a[sources[lane]];
  }
  for (const auto& [slot, result] : {std::pair(in.d[1], &predicate), {in.d[0], &value}})
    warp.write(slot, kAllLanes, *result);
  return true;
}

void Collectives::meet(const Execution& exec) {
  Warp& warp = exec.warp;
  for (int operand : {kMembers, kB, kC}) require_written(findings_, exec, exec.in.s[operand], Action::LaneIndex);
  const Lanes& masks = warp.read(exec.in.s[kMembers]);
  if (const Mask strays = exec.lanes & ~lanes_where([&](int lane) { return masks[lane] >> lane & 1; }))
    findings_.halt(Problem::NotAMember, {exec.site(strays, Action::Executes)});
  if (masks[first_lane(exec.lanes)] == kAllLanes) exec.note_convergence();
  const Group group{exec.pc, exec.lanes, Group::AtCollective};
  if (!(members_of(masks, exec.lanes) & warp.alive & ~exec.lanes)) return execute(warp, {&group, 1});
  warp.park(group);
  settle(warp);
}

// Lanes may meet at different instructions of the same kind.
void Collectives::settle(Warp& warp) {
  for (size_t i = 0; i < warp.groups.size(); ++i) {
    if (warp.groups[i].state != Group::AtCollective) continue;
    const u16 form = warp.code[warp.groups[i].pc].form;
    std::vector<Group> meeting;
    Mask needed = warp.groups[i].lanes, present = 0;
    for (Mask before = kAllLanes; before != present;) {
      before = present;
      for (const Group& other : warp.groups) {
        const Instr& in = warp.code[other.pc];
        if (other.state != Group::AtCollective || in.form != form || !(other.lanes & needed & ~present)) continue;
        meeting.push_back(other);
        present |= other.lanes;
        needed |= members_of(warp.read(in.s[kMembers]), other.lanes) & warp.alive;
      }
    }
    if (needed & ~present) continue;
    std::erase_if(warp.groups, [&](const Group& other) { return other.lanes & present; });
    execute(warp, meeting);
    return settle(warp);
  }
}

void Collectives::execute(Warp& warp, std::span<const Group> groups) {
  const Collective mode = Collective(warp.code[groups[0].pc].form);
  Lanes operands[kOperands], value{}, predicate{};
  Taint source_taint, taint;
  Mask present = 0;
  for (const Group& group : groups) {
    const Instr& in = warp.code[group.pc];
    for (int i = 0; i < kOperands; ++i)
      if (!present) operands[i] = warp.read(in.s[i]);
      else each_lane(group.lanes, [&](int lane) { operands[i][lane] = warp.read(in.s[i])[lane]; });
    present |= group.lanes;
    if (in.s[kA] < 0 || !(warp.taints[in.s[kA]].lanes() & group.lanes)) continue;
    for (int i = 0; i < 4; ++i) source_taint.bytes[i] |= warp.taints[in.s[kA]].bytes[i] & group.lanes;
    taint.origin = warp.taints[in.s[kA]].origin;
  }
  const Mask tainted = source_taint.lanes();

  if (mode == Collective::Sync) {
    for (Mask rest = present; rest;) {
      const Mask members = operands[kMembers][first_lane(rest)] & present;
      Knowledge shared;
      order_.gather(shared, warp, members);
      warp.knowledge.assign(members, warp.alive, shared);
      rest &= ~members;
    }
  } else if (mode <= Collective::ShflIdx) {
    int sources[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int source = shuffle_source(mode, lane, operands[kB][lane], operands[kC][lane]);
      predicate[lane] = source >= 0;
      sources[lane] = source >= 0 ? source : lane;
      value[lane] = operands[kA][sources[lane]];
    }
    const Mask absent =
        present & ~lanes_where([&](int lane) { return (present & operands[kMembers][lane]) >> sources[lane] & 1; });
    for (int i = 0; i < 4 && (tainted || absent); ++i)
      taint.bytes[i] = absent | lanes_where([&](int lane) { return source_taint.bytes[i] >> sources[lane] & 1; });
    if (absent) taint.origin = groups[0].pc;
  } else {
    each_value(operands[kMembers], present, [&](Mask members, Mask lanes) {
      members &= present;
      auto result = agree(mode, first_lane(lanes), members, operands[kA]);
      each_lane(lanes, [&](int lane) {
        if (mode == Collective::MatchAny) result = agree(mode, lane, members, operands[kA]);
        value[lane] = result.first;
        predicate[lane] = mode == Collective::Elect ? lane == first_lane(members) : result.second;
      });
      for (Mask& byte : taint.bytes) byte |= members & tainted ? lanes : 0;
    });
  }

  for (const Group& group : groups) {
    const Instr& in = warp.code[group.pc];
    warp.write(in.d[1], group.lanes, predicate);
    warp.write(in.d[0], group.lanes, value, taint);
    warp.park({group.pc + 1, group.lanes});
  }
}

}  // namespace ws
