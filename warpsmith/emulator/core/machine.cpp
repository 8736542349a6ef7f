#include "machine.h"

#include <numeric>
#include <stdexcept>

namespace ws {
namespace {

const Options& validated(const Options& options) {
  auto sms = [](const Layout& gpcs) { return std::accumulate(gpcs.begin(), gpcs.end(), u64{0}); };
  auto agrees = [&](const Layout& gpcs) { return sms(gpcs) == sms(options.layouts[0]) && sms(gpcs) - 1 < 4096; };
  if (options.ranks < 1 || options.ranks > 64 || options.layouts.empty() ||
      !std::ranges::all_of(options.layouts, agrees))
    throw std::invalid_argument("bad rank or SM count");
  return options;
}

bool in_range(const LaunchConfig& config) {
  const Dims& large = config.preferred_cluster;
  bool ok = config.dynamic_shared <= (1u << 20) && config.footprint.registers >= 1;
  for (int i = 0; i < 3; ++i)
    ok = ok && config.block[i] - 1 < 1024 && config.cluster[i] - 1 < 16 && large[i] - 1 < 16 &&
         config.grid[i] - 1 < (1u << 21) && config.grid[i] % large[i] == 0 && large[i] % config.cluster[i] == 0;
  return ok && volume(config.block) <= 1024 && volume(large) <= 16 && volume(config.grid) <= (1u << 21);
}

u64 blocks_per_sm(const LaunchConfig& config) {
  const Footprint& needs = config.footprint;
  return std::clamp<u64>(std::min({2048 / volume(config.block), u64(65536 / needs.registers),
                                   u64(needs.carveout / std::max(needs.shared_bytes, 1u))}),
                         1, 32);
}

}  // namespace

Machine::Machine(const Options& options)
    : options_(validated(options)), gpus_(options.ranks, Placement(options.layouts)) {}

Machine::~Machine() = default;

u32 Machine::add_launch(LaunchConfig config) {
  if (config.rank >= options_.ranks || (config.kernel && !in_range(config)))
    throw std::invalid_argument("the launch's rank, grid, block, cluster or shared size is out of range");
  if (config.kernel) {
    validate(*config.kernel);
    const u64 resident_blocks = std::min<u64>(volume(config.grid), blocks_per_sm(config) * gpus_[0].sms());
    crew_.first().budget.require_room(resident_blocks * Blocks::bytes_of(config));
  }
  config.traced &= options_.trace && config.kernel;
  const Launch& launch = launches_.add(std::move(config));
  crew_.first().tracer.add_launch(launch);
  return launch.id;
}

void Machine::run(u64 budget, std::function<void()> poll) {
  if (halted()) return;
  Worker& first = crew_.first();
  limits_.instructions = instructions() + std::min(budget, ~u64{0} >> 1);
  first.budget.set_poll(std::move(poll));
  try {
    scheduler_.run();
    if (launches_.all_finished()) first.memory.check_sparse_buffers();
  } catch (const Halt&) {
    limits_.halted = true;
  } catch (...) {
    limits_.halted = true;
    throw;
  }
}

void Machine::require_finished() {
  if (launches_.all_finished() || limits_.halted.exchange(true)) return;
  scheduler_.report_deadlock();
}

void Machine::add_outside(u32 id, u64 address, bool writes, u64 start, u64 bytes, u64 pitch, u64 rows) {
  const Launch& launch = launches_.at(id);
  const OutsideAccess access{id, launch.stream, &buffers_.at(address), writes, start, bytes, pitch, rows};
  if (launch.kernel || !launches_.finished(id) || !bytes || !rows || (rows > 1 && pitch < bytes))
    throw std::invalid_argument("bad access from outside");
  for (const OutsideAccess& earlier : launches_.add_outside(access))
    findings_.report(Problem::RaceStreams, {earlier.site(), access.site()}, access.region->at(start));
  if (!launches_.follows_all(launch)) crew_.first().races.check_outside(access, launch.start);
}

}  // namespace ws
