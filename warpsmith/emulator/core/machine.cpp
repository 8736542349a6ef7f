#include "machine.h"

#include <stdexcept>

namespace ws {
namespace {

const Options& validated(const Options& options) {
  if (options.ranks < 1 || options.ranks > 64 || options.sms < 1) throw std::invalid_argument("bad rank or SM count");
  return options;
}

bool in_range(const LaunchConfig& config) {
  bool ok = config.blocks_per_sm >= 1 && config.dynamic_shared <= (1u << 20);
  for (int i = 0; i < 3; ++i)
    ok = ok && config.block[i] - 1 < 1024 && config.cluster[i] - 1 < 16 && config.grid[i] - 1 < (1u << 21) &&
         config.grid[i] % config.cluster[i] == 0;
  return ok && volume(config.block) <= 1024 && volume(config.cluster) <= 16 && volume(config.grid) <= (1u << 21);
}

}  // namespace

Machine::Machine(const Options& options) : options_(validated(options)) {}

Machine::~Machine() = default;

void Machine::add_launch(LaunchConfig config) {
  validate(*config.kernel);
  if (config.rank >= options_.ranks || !in_range(config))
    throw std::invalid_argument("the launch's rank, grid, block, cluster or shared size is out of range");
  const u64 resident_blocks = std::min<u64>(volume(config.grid), u64(config.blocks_per_sm) * options_.sms);
  budget_.require_room(resident_blocks * Blocks::bytes_of(config));
  config.traced &= options_.trace;
  tracer_.add_launch(streams_.add(std::move(config)));
}

void Machine::run(std::function<void()> poll) {
  budget_.set_poll(std::move(poll));
  try {
    scheduler_.run();
    memory_.check_sparse_buffers();
  } catch (const Halt&) {
  }
}

}  // namespace ws
