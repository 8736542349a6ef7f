// Races between accesses to a block's shared memory and the block's exit.
#include "races.h"

namespace ws {

// Accesses to the block's shared memory, by peers or by copies.
struct BlockVisits {
  struct Visit {
    u32 record, landing;  // the second, if any, stands for the same access
    i64 offset;
  };
  std::vector<Visit> all;
};

void Races::note_visit(const Access& access, i64 offset, const Access* landing) {
  const BlockVisits::Visit visit{make_record(access, 0, access.lanes),
                                 landing ? make_record(*landing, 0, access.lanes) : 0, offset};
  auto& visits = access.owner->visits.get().all;
  if (visits.empty() || visits.back().record != visit.record) visits.push_back(visit);
}

void Races::check_exit(const Execution& exec, const Clock& before) {
  const BlockVisits* visits = exec.block().visits.find();
  if (!visits) return;
  for (const auto& visit : visits->all) {
    const Record& record = records_[visit.record];
    const Mask late = unknown_to(before, record, record.lanes);
    if (!late || (visit.landing && !unknown_to(before, records_[visit.landing], record.lanes))) continue;
    const Problem problem = record.block == exec.block().id ? Problem::ExitBeforeCopy : Problem::PeerExited;
    findings_.report(problem, {site(record, late, Action::Access), exec.site(Action::Exit)},
                     {RegionKind::Shared, visit.offset});
  }
}

}  // namespace ws
