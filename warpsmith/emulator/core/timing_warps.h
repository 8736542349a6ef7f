// A warp in the timing model. It issues in order, queues for its SM's units, and waits for memory and for others.
#pragma once

#include "timing_sm.h"

namespace ws::timing {

class Warp final : public Actor {
 public:
  Warp(Resident& block, std::span<const TraceEntry> entries, Moment* loads, const Moment& start);
  void act(double now) override;

 private:
  // When each group of asynchronous operations is done. The last is still open.
  class Groups {
   public:
    void add(const Moment& done) { all_.merge(done); }
    void commit() { committed_.push_back(all_); }
    Moment all_but(u32 pending) const {
      return pending < committed_.size() ? committed_.end()[-1 - i64(pending)] : Moment{};
    }
    const Moment& all() const { return all_; }

   private:
    Moment all_;
    std::vector<Moment> committed_;
  };

  // These return false if the warp must stop before the entry. It has then been told when to try again.
  bool compute(const TraceEntry& entry);
  bool access(const TraceEntry& entry, const Deed& deed);
  bool other(const TraceEntry& entry, const Deed& deed);
  bool await(Latch& latch, double later, Cause cause);
  bool is_due();

  double fetch(u32 stage, double bytes, double now);
  double sleep(double ns) const;
  void fence(Scope scope);
  Moment to_shared(const TraceEntry& entry, const Deed& deed, double sent);
  Moment to_memory(const TraceEntry& entry, const Deed& deed, double sent);
  Moment to_rank(u32 sectors, u32 ranks, bool returns, double sent);
  void copy(const TraceEntry& entry);
  void signal(const TraceEntry& entry, const Deed& deed);
  Moment until(double time, Cause cause, u32 deeper = 0) const;
  void wait(double time, Cause cause) { now_ = until(time, cause); }

  Resident& block_;
  Running& launch_;
  World& world_;
  Sm& sm_;
  const Constants& c_;
  Queue* const units_;
  const TraceEntry *next_, *const end_;
  Moment* const loads_;
  Moment now_, stores_, mmas_, last_copy_;
  Groups copies_, bulk_reads_, bulk_writes_, group_mmas_;
  bool at_port_ = false;
  bool fenced_ = false;  // the fence before the next entry is done
};

}  // namespace ws::timing
