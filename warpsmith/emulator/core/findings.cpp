#include "findings.h"

namespace ws {

void Findings::report(Problem problem, std::span<const Site> sites, Where where) {
  auto key = [](const Site& site) { return site.instr ? u64(site.instr) : site.launch; };
  const u64 first = sites.empty() ? 0 : key(sites.front()), last = sites.empty() ? 0 : key(sites.back());
  const std::lock_guard held(mutex_);
  const auto [entry, fresh] = index_.try_emplace({problem, first, last}, all_.size());
  if (fresh) all_.push_back({problem, {sites.begin(), sites.end()}, where});
  else ++all_[entry->second].count;
}

void Findings::report(Problem problem, std::initializer_list<Site> sites, Where where) {
  report(problem, std::span(sites.begin(), sites.size()), where);
}

void Findings::halt(Problem problem, std::initializer_list<Site> sites, Where where) {
  report(problem, sites, where);
  throw Halt{};
}

}  // namespace ws
