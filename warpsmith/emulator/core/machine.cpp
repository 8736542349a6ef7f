#include "machine.h"

#include <unistd.h>

#include <fstream>
#include <stdexcept>

namespace ws {
namespace {

// 0 on a system without /proc.
u64 resident_bytes() {
  u64 mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * u64(sysconf(_SC_PAGESIZE));
}

}  // namespace

Machine::Machine(const Options& options) : options_(options), random_state_(mix(options.schedule_seed)) {
  if (options.ranks < 1 || options.ranks > 64 || options.sms < 1) throw std::invalid_argument("bad rank or SM count");
  queues_.resize(options.ranks);
  completed_.resize(options.ranks);
  free_sms_.assign(options.ranks, options.sms);
  resident_at_start_ = resident_bytes();
}

u64 Machine::add_buffer(u8* data, u64 size, u32 flags, i32 home, u64 lead) {
  if (buffers_.size() + 1 >= kSharedWindow) throw std::invalid_argument("too many buffers");
  if (lead % 16 || (lead | size | (lead + size)) >> (kWindowShift - 1)) throw std::invalid_argument("a buffer does not fit its window");
  Region& buffer = buffers_.emplace_back(i32(buffers_.size()), data, size, flags);
  buffer.home = home;
  buffer.lead = lead;
  return (u64(buffers_.size()) << kWindowShift) + lead;
}

void Machine::set_runs(u64 address, std::vector<u64> runs, u64 bytes) {
  Region& buffer = buffers_.at((address >> kWindowShift) - 1);
  std::ranges::sort(runs);
  buffer.runs = std::move(runs);
  buffer.run_bytes = bytes;
}

u64 Machine::add_multicast(std::vector<u64> members, u64 size) {
  if (members.empty()) throw std::invalid_argument("a multicast address needs members");
  const u64 address = add_buffer(nullptr, size, kReadOnly, -1);
  buffers_.back().members = std::move(members);
  return address;
}

void Machine::add_launch(LaunchConfig config) {
  config.kernel->validate();
  bool ok = config.rank < options_.ranks && config.blocks_per_sm >= 1 && config.dynamic_shared <= (1u << 20);
  for (int i = 0; i < 3; ++i)
    ok = ok && config.block[i] - 1 < 1024 && config.cluster[i] - 1 < 16 && config.grid[i] - 1 < (1u << 21) &&
         config.grid[i] % config.cluster[i] == 0;
  if (!ok || volume(config.block) > 1024 || volume(config.cluster) > 16 || volume(config.grid) > (1u << 21))
    throw std::invalid_argument("the launch's rank, grid, block, cluster or shared size is out of range");
  const u64 resident_blocks = std::min<u64>(volume(config.grid), u64(config.blocks_per_sm) * options_.sms);
  if (resident_blocks * block_bytes(config) > options_.memory_budget / 4)
    throw std::invalid_argument("the registers and local memory of a launch's resident threads take the emulator more than " +
                                std::to_string(options_.memory_budget >> 22) + " MB; use smaller arrays in each thread");

  auto launch = std::make_unique<Launch>();
  static_cast<LaunchConfig&>(*launch) = std::move(config);
  auto& queue = queues_[launch->rank];
  const std::vector<u8>& module_data = launch->kernel->module_data;
  launch->id = u32(launches_.size());
  launch->previous = queue.empty() ? nullptr : queue.back();
  launch->param_region = Region(Region::kParam, launch->parameters.data(), launch->parameters.size(), kReadOnly);
  launch->const_region = Region(Region::kConst, const_cast<u8*>(module_data.data()), module_data.size(), kReadOnly);
  launch->place = u32(queue.size());
  launch->reached.resize(launch->kernel->code.size());
  launch->traced &= options_.trace;
  if (launch->traced) launch->trace.counters.resize(launch->kernel->code.size());
  queue.push_back(launch.get());
  launches_.push_back(std::move(launch));
}

Site Machine::site(const Step& step, Mask lanes, const char* action) const {
  return {step.launch().id, step.block().linear, step.warp.thread(first_lane(lanes)), step.pc, action};
}

Site Machine::site(const Record& record, Mask lanes, const char* action) const {
  const BlockInfo& block = blocks_[record.block];
  return {block.launch, block.linear, u32(record.warp * kLanes + first_lane(lanes)), record.pc, action};
}

void Machine::report(const char* code, std::vector<Site> sites, i32 region, i64 offset) {
  auto instr = [&](const Site& at) { return &launches_[at.launch]->kernel->code[at.pc]; };
  const Instr *a = sites.empty() ? nullptr : instr(sites.front()), *b = sites.empty() ? nullptr : instr(sites.back());
  const auto [entry, fresh] = finding_index_.try_emplace({code, a, b}, findings_.size());
  if (fresh) findings_.push_back({code, std::move(sites), region, offset});
  else ++findings_[entry->second].count;
}

u64 Machine::block_bytes(const LaunchConfig& launch) {
  const Kernel& kernel = *launch.kernel;
  const u64 warp = kernel.slots * (sizeof(Lanes) + sizeof(Taint)) + 2 * u64(kernel.local_bytes) * kLanes;
  return (volume(launch.block) + kLanes - 1) / kLanes * warp + kernel.static_shared + launch.dynamic_shared;
}

void Machine::check_memory() {
  unchecked_bytes_ = 0;
  if (resident_bytes() > resident_at_start_ + options_.memory_budget) halt("memory_budget", {}, Region::kNone, i64(options_.memory_budget >> 20));
}

void Machine::halt(const char* code, std::vector<Site> sites, i32 region, i64 offset) {
  report(code, std::move(sites), region, offset);
  throw Halt{};
}

}  // namespace ws
