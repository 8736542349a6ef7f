#include "recording.h"

#include <map>
#include <numeric>
#include <stdexcept>

namespace ws {
namespace {

// Puts each of a run's entries after the stage that makes it.
void order_run(const Code& code, std::span<const TraceEntry> run, std::vector<u32>& place,
               std::vector<TraceEntry>& to) {
  const u32 start = run[0].pc;
  for (u32 i = u32(run.size()); --i;) place[run[i].pc] = i;
  std::vector<bool> taken(run.size() > 1 ? run.size() : 0);
  for (u32 stage = code.first_stage[start]; stage < code.first_stage[start + 1]; ++stage) {
    to.push_back({start, TraceEntry::Stage, 0, 0, 0, stage});
    const u32 event = code.stages[stage].event;
    if (event == Recording::kNone) continue;
    for (u32 i = std::exchange(place[event], 0); i && i < run.size() && run[i].pc == event; ++i)
      to.push_back(run[i]), taken[i] = true;
  }
  for (u32 i = 1; i < run.size(); ++i) {
    place[run[i].pc] = 0;
    if (!taken[i]) to.push_back(run[i]);  // lanes that had diverged made it
  }
}

Recording::Launch ordered(const LaunchTrace& trace, const Code& code, u32 number) {
  const Launch& launch = *trace.launch;
  Recording::Launch made{launch.rank, number,        Needs::of(launch), {}, {0}, {},
                         trace.spans, trace.signals, trace.counters};
  std::vector<const BlockTrace*> blocks;
  for (const BlockTrace& block : trace.blocks) blocks.push_back(&block);
  std::ranges::sort(blocks, {}, &BlockTrace::id);
  std::vector<u32> place(code.deeds.size());
  for (const BlockTrace* block : blocks) {
    made.blocks.push_back({block->cluster_size, block->pace});
    for (const std::vector<TraceEntry>& entries : block->warps) {
      for (size_t first = 0, end; first < entries.size(); first = end) {
        for (end = first + 1; end < entries.size() && entries[end].kind != TraceEntry::Run;) ++end;
        order_run(code, std::span(entries).subspan(first, end - first), place, made.entries);
      }
      made.warp_starts.push_back(u32(made.entries.size()));
    }
  }
  made.entries.shrink_to_fit();
  double issued = 0;
  for (const TraceEntry& entry : made.entries)
    if (entry.kind == TraceEntry::Stage) issued += code.stages[entry.item].demand[size_t(Unit::Issue)];
  made.instructions = u64(issued);
  return made;
}

// Turns the tracer's links into a graph of landings.
class Linker {
 public:
  Linker(const Tracer& tracer, std::span<const u32> kept, Recording& recording)
      : tracer_(tracer), flow_(tracer.flow()), recording_(recording), place_(tracer.launches(), Recording::kNone) {
    for (u32 i = 0; i < kept.size(); ++i) place_[kept[i]] = i;
    const auto& writes = flow_.writes();
    own_.assign(writes.size(), Recording::kNone);
    whole_ = own_;
    for (u32 id = 1; id < writes.size(); ++id) {
      const Flow::Write& write = writes[id];
      if (!write.leaves) continue;
      std::vector<u32>& same = by_warp_[{write.launch, write.pc, write.block, write.warp}];
      ordinals_[id] = u32(same.size());
      same.push_back(id);
      if (place_[write.launch] != Recording::kNone) leaving_[twin_of(write)][write.pc].push_back(id);
    }
  }

  void link() {
    each_link([&](const Deed& deed, TraceEntry& entry, const Flow::Link& link) {
      // Of the additions to a counter, only the last must wait for the others: it is the one that acts on their sum.
      const bool waits = !(deed.counts && link.write && flow_.writes()[link.write].followed);
      std::vector<u32> inputs;
      for (const u32 write : waits ? flow_.ids(link.found) : std::span<const u32>()) inputs.push_back(whole(write));
      awaited_[entry.amount] = joined(inputs, false);
    });
    each_link([&](const Deed&, TraceEntry& entry, const Flow::Link& link) {
      const Recording::Link made{awaited_[entry.amount], link.write ? own_[link.write] : Recording::kNone};
      const bool matters = made.awaited != Recording::kNone || made.made != Recording::kNone;
      entry.amount = matters ? u32(recording_.links.size()) : 0;
      if (matters) recording_.links.push_back(made);
    });
    std::ranges::sort(edges_);
    for (const auto& [from, to] : edges_) {
      Recording::Landing& landing = recording_.landings[from];
      if (!landing.outputs++) landing.first_output = u32(recording_.outputs.size());
      recording_.outputs.push_back(to);
    }
  }

 private:
  static constexpr u32 kAnyCluster = ~0u;

  u32 twin_of(const Flow::Write& write) const { return tracer_.of(write.launch).launch->twin; }

  template <class F>
  void each_link(F&& visit) {
    for (Recording::Launch& launch : recording_.launches)
      for (TraceEntry& entry : launch.entries)
        if (entry.is_access() && entry.amount)
          visit(recording_.codes[launch.code].deeds[entry.pc], entry, flow_.links()[entry.amount]);
  }

  u32 joined(std::vector<u32> inputs, bool skewed) {
    std::erase(inputs, Recording::kNone);
    if (inputs.empty() || (inputs.size() == 1 && !skewed)) return inputs.empty() ? Recording::kNone : inputs[0];
    const u32 number = u32(recording_.landings.size());
    recording_.landings.push_back({Recording::kNone, u32(inputs.size()), 0, 0, skewed});
    for (const u32 input : inputs) edges_.emplace_back(input, number);
    return number;
  }

  // Of a write in a launch that is kept.
  u32 own(u32 id) {
    if (own_[id] == Recording::kNone) {
      own_[id] = u32(recording_.landings.size());
      recording_.landings.push_back({place_[flow_.writes()[id].launch], 0});
    }
    return own_[id];
  }

  // The same warp's same write in the twin. If it makes none, all that the nearest instruction sends to other ranks
  // from the same cluster, or else from any. Ranks that share out a row have other warps send it, but in the same wave.
  u32 mirrored(u32 id) {
    const Flow::Write& write = flow_.writes()[id];
    const auto twin = leaving_.find(twin_of(write));
    if (twin == leaving_.end()) return Recording::kNone;
    auto distance = [&](const auto& site) { return std::abs(i64(site.first) - i64(write.pc)); };
    const auto& [pc, all] = *std::ranges::min_element(twin->second, {}, distance);
    const auto same = by_warp_.find({flow_.writes()[all[0]].launch, pc, write.block, write.warp});
    if (same != by_warp_.end()) return own(same->second[std::min<size_t>(ordinals_[id], same->second.size() - 1)]);
    const u32 near = sent_from(all, write.cluster);
    return near != Recording::kNone ? near : sent_from(all, kAnyCluster);
  }

  // Of those of one instruction's writes that a cluster makes. None if it makes none.
  u32 sent_from(const std::vector<u32>& writes, u32 cluster) {
    const auto [found, fresh] = every_.try_emplace({writes[0], cluster});
    if (fresh) {
      std::vector<u32> inputs;
      for (const u32 each : writes)
        if (cluster == kAnyCluster || flow_.writes()[each].cluster == cluster) inputs.push_back(own(each));
      found->second = joined(inputs, false);
    }
    return found->second;
  }

  // Of a write and all that it built on. A chain of atomics is too long for recursion.
  u32 whole(u32 wanted) {
    for (std::vector<u32> stack{wanted}; !stack.empty();) {
      const u32 id = stack.back();
      const Flow::Write& write = flow_.writes()[id];
      const size_t depth = stack.size();
      if (!done_.contains(id))
        for (const u32 earlier : flow_.ids(write.built_on))
          if (earlier < id && !done_.contains(earlier)) stack.push_back(earlier);
      if (stack.size() > depth) continue;
      stack.pop_back();
      if (!done_.insert(id).second) continue;
      const bool kept = place_[write.launch] != Recording::kNone;
      std::vector<u32> inputs{kept ? own(id) : write.leaves ? mirrored(id) : Recording::kNone};
      if (write.leaves) inputs[0] = joined(inputs, true);
      for (const u32 earlier : flow_.ids(write.built_on)) inputs.push_back(whole_[earlier]);
      whole_[id] = joined(inputs, false);
    }
    return whole_[wanted];
  }

  const Tracer& tracer_;
  const Flow& flow_;
  Recording& recording_;
  std::vector<u32> place_;        // by the tracer's launch: its number in the recording
  std::vector<u32> own_, whole_;  // by write
  std::unordered_set<u32> done_;
  std::unordered_map<u32, u32> ordinals_, awaited_;
  std::map<std::pair<u32, u32>, u32> every_;                // by an instruction's first write, and a cluster
  std::map<std::array<u32, 4>, std::vector<u32>> by_warp_;  // the writes that leave their rank
  std::map<u32, std::map<u32, std::vector<u32>>> leaving_;  // those of them that are kept, by twin and pc
  std::vector<std::pair<u32, u32>> edges_;
};

template <class Self, class F>
void each_field(Self& recording, F&& visit) {
  auto each = [&](auto&... fields) { (visit(fields), ...); };
  for (auto& code : recording.codes) each(code.stages, code.waits, code.first_stage, code.deeds, code.slots);
  for (auto& launch : recording.launches)
    each(launch.rank, launch.code, launch.needs, launch.blocks, launch.warp_starts, launch.entries, launch.spans,
         launch.signals, launch.counters, launch.instructions);
  each(recording.landings, recording.outputs, recording.links, recording.mailboxes, recording.ranks);
}

}  // namespace

Recording Recording::of(const Tracer& tracer, u32 ranks, std::span<const u32> kept, std::span<const u32> code_of,
                        std::vector<Code> codes) {
  if (tracer.overflowed()) throw std::length_error("the trace is too long");
  Recording recording;
  recording.codes = std::move(codes);
  recording.ranks = ranks;
  for (size_t i = 0; i < kept.size(); ++i) {
    const LaunchTrace& trace = tracer.of(kept[i]);
    const Code& code = recording.codes.at(code_of[i]);
    if (!trace.launch->traced || code.deeds.size() != trace.counters.size())
      throw std::invalid_argument("the launch was not traced, or the code is not its own");
    recording.launches.push_back(ordered(trace, code, code_of[i]));
    for (size_t pc = 0; pc < trace.counters.size(); ++pc) {
      float& longest = recording.codes[code_of[i]].deeds[pc].poll_sleep_ns;
      longest = std::max(longest, float(trace.counters[pc].poll_sleep_ns));
    }
  }
  recording.mailboxes.assign(tracer.mailboxes().begin(), tracer.mailboxes().end());
  std::ranges::sort(recording.mailboxes);
  Linker(tracer, kept, recording).link();
  return recording;
}

std::string Recording::to_bytes() const {
  std::string bytes;
  auto put = [&](const auto& value) { bytes.append(reinterpret_cast<const char*>(&value), sizeof value); };
  put(codes.size()), put(launches.size());
  each_field(*this, [&](const auto& field) {
    if constexpr (requires { field.data(); })
      put(field.size()), bytes.append(reinterpret_cast<const char*>(field.data()), std::span(field).size_bytes());
    else put(field);
  });
  return bytes;
}

Recording Recording::from_bytes(std::string_view bytes) {
  auto take = [&](void* to, size_t size) {
    if (size > bytes.size()) throw std::invalid_argument("the recording is cut short");
    bytes.remove_prefix(bytes.copy(static_cast<char*>(to), size));
  };
  auto sized = [&](auto& items) {
    size_t count;
    take(&count, sizeof count);
    items.resize(std::min(count, bytes.size()));
  };
  Recording recording;
  sized(recording.codes), sized(recording.launches);
  each_field(recording, [&](auto& field) {
    if constexpr (requires { field.data(); }) sized(field), take(field.data(), std::span(field).size_bytes());
    else take(&field, sizeof field);
  });
  return recording;
}

bool ranks_are_alike(const Tracer& tracer) {
  enum Measure { Instructions, LongestWarp, Sectors, Sleep, Fences, Measures };
  constexpr double kSlack[Measures] = {64, 64, 64, 0, 0}, kMost = 1.03;
  std::map<u32, std::array<double, Measures>> firsts;
  std::vector<std::pair<u32, std::array<double, Measures>>> others;
  for (u32 id = 0; id < tracer.launches(); ++id) {
    const LaunchTrace& trace = tracer.of(id);
    if (!trace.launch->traced) continue;
    const std::vector<Instr>& code = trace.launch->kernel->code;
    std::vector<u32> length(code.size() + 1);  // from each instruction to the end of its run
    for (size_t pc = code.size(); pc--;)
      length[pc] = 1 + (pc + 1 < code.size() && !code[pc + 1].has(Flag::Leader) ? length[pc + 1] : 0);
    std::array<double, Measures> work{};
    for (const BlockTrace& block : trace.blocks)
      for (const std::vector<TraceEntry>& entries : block.warps) {
        double own = 0;
        for (const TraceEntry& entry : entries) {
          const Op op = code[entry.pc].op;
          if (entry.kind == TraceEntry::Run) own += length[entry.pc];
          if (entry.kind == TraceEntry::Global || entry.kind == TraceEntry::Remote) work[Sectors] += entry.sectors;
          if (entry.kind == TraceEntry::Copy) work[Sectors] += entry.amount / kSectorBytes;
          if (entry.kind == TraceEntry::Other)
            work[Sleep] += op == Op::Sleep ? entry.amount : 0, work[Fences] += op == Op::Fence;
        }
        work[Instructions] += own;
        work[LongestWarp] = std::max(work[LongestWarp], own);
      }
    if (trace.launch->rank) others.emplace_back(trace.launch->twin, work);
    else firsts[trace.launch->twin] = work;
  }
  return std::ranges::all_of(others, [&](const auto& other) {
    for (int i = 0; i < Measures; ++i)
      if (other.second[i] > kMost * firsts[other.first][i] + kSlack[i]) return false;
    return true;
  });
}

}  // namespace ws
