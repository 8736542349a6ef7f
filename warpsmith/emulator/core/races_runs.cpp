// The race check for the lanes of a load or a store. Most cells have the history of the one before, but for anchors
// that go up with the lane, so one cell is judged and speaks for those like it.
#include "races.h"

namespace ws {
namespace {

constexpr u32 kAnchor = 31;

// What becomes of cells of one history. Its anchors are those that a run from lane 0 would find and leave.
class Change {
 public:
  // For each of a cell's two lists.
  struct List {
    History before, after;
    u32 matters;  // the bits that must be as in `before`
    u32 stays;    // the bits that do not become as in `after`
  };

  Change() = default;
  Change(Mask lanes, List write, List reads) : lanes_(lanes >> first_lane(lanes)) {
    auto both = [](u32 a, u32 b) { return std::bit_cast<Words>(Cells{} + (a | u64(b) << 32)); };
    const u32 lane = first_lane(lanes);
    moves_ = both(write.after ? kAnchor : 0, reads.after ? kAnchor : 0);
    before_ = moved(both(write.before.packed, reads.before.packed), Words{} - lane);
    after_ = moved(both(write.after.packed, reads.after.packed), -lane & moves_);
    matters_ = both(write.matters, reads.matters);
    stays_ = both(write.stays, reads.stays);
  }

  // Each element of the run has 1 << `split` of the cells. Returns false, having changed nothing, if any is unlike.
  [[gnu::always_inline]] bool apply(std::span<Cell> cells, Run run, int split) const {
    if (run.lanes >> run.lane() != lanes_) return false;
    if (cells.size() == 1) return apply(cells[0], run.lane());
    auto lanes = [&](u32 first) { return ((Words{0, 0, 1, 1, 2, 2, 3, 3} + first) >> split) * run.step + run.lane(); };
    auto four = [&](u32 first) { return words_at(&cells[first]); };  // perhaps with a page's spare ones
    const u32 count = u32(cells.size());
    auto inside = [&](u32 first) { return Words(Signed{0, 0, 1, 1, 2, 2, 3, 3} < i32(count - first)); };
    Words unlike{};
    for (u32 i = 0; i < count; i += 4) unlike |= (four(i) ^ moved(before_, lanes(i))) & inside(i);
    if (any(unlike & matters_)) return false;
    for (u32 i = 0; i < count; i += 4) {
      const Words old = four(i);
      put_words(&cells[i], old ^ ((old ^ moved(after_, lanes(i) & moves_)) & ~stays_ & inside(i)));
    }
    return true;
  }

 private:
  using Signed = i32 __attribute__((vector_size(32)));
  using Cells = u64 __attribute__((vector_size(32)));

  template <class T>
  static T moved(T lists, T lanes) {
    return (lists & ~kAnchor) | ((lists + lanes) & kAnchor);
  }

  [[gnu::always_inline]] bool apply(Cell& cell, u32 lane) const {
    u32* const lists[2] = {&cell.write.packed, &cell.reads.packed};
    auto unlike = [&](int i) { return (*lists[i] ^ moved<u32>(before_[i], lane)) & matters_[i]; };
    if (unlike(0) | unlike(1)) return false;
    for (int i = 0; i < 2; ++i) *lists[i] ^= (*lists[i] ^ moved<u32>(after_[i], lane & moves_[i])) & ~stays_[i];
    return true;
  }

  Mask lanes_ = 0;
  Words before_{}, after_{}, matters_{}, stays_{}, moves_{};
};

// Any anchor will do for a list that is empty, or that every lane comes after.
u32 what_matters(History history, u32 followed_head) {
  return !history || history.head() == followed_head ? ~kAnchor : ~0u;
}

// `judge` gives the Change for a cell and its lanes, or one that applies to nothing. `one_by_one` takes an element
// that no Change applies to.
template <class Judge, class F>
[[gnu::always_inline]] inline void each_run(const Access& access, Cursor& cursor, Judge&& judge, F&& one_by_one) {
  const u64 skew = access.region.skew();
  const int shift = std::countr_zero(access.bytes);
  const bool whole_cells = std::has_single_bit(access.bytes);
  Change change;
  for (Run rest : access.pattern->runs())
    for (u32 most = kLanes; rest.count;) {
      const u64 offset = access.offsets[rest.lane()], place = offset + skew;
      Page& page = cursor.seek(place, shift);
      const u32 count = std::min<u32>({rest.count, most, u32(Page::kBytes - place % Page::kBytes) >> shift});
      const int split = shift - page.cell_shift;
      const std::span cells(&page.cells[Cursor::cell_of(page, place)], count << split);
      const bool done =
          whole_cells && !page.strong &&
          (change.apply(cells, rest, split) || (change = judge(cells[0], rest.lanes)).apply(cells, rest, split));
      if (!done && count > 1) {
        most = 1;
        continue;
      }
      if (!done) one_by_one(offset, rest.lanes);
      if (rest.count -= count) rest.lanes = rest.lanes_at(count);
    }
}

}  // namespace

void Races::check_reads(const Access& access) {
  if (access.in.strong()) return check_strong_reads(access);
  Cursor cursor = access.region.cursor();
  Followed writes;
  auto judge = [&](const Cell& cell, Mask lanes) -> Change {
    if (!follows(access, first_lane(lanes), cell.write, writes)) return {};
    const Change::List write{cell.write, {}, what_matters(cell.write, writes.head), ~0u};
    if (write.matters == ~0u && !std::has_single_bit(lanes)) return {};
    const Mask readers = access.stamp.agent == Agent::Together ? kAllLanes : lanes;
    const History kept = still_needed(access, cell.reads), after = push(access, kept, readers);
    if (readers == kAllLanes) return {lanes, write, {cell.reads, after, ~kAnchor, kAnchor}};
    return {lanes, write, {cell.reads, after, kept ? ~0u : ~kAnchor, 0}};
  };
  each_run(access, cursor, judge, [&](u64 offset, Mask lanes) { check_read(access, cursor, offset, lanes, writes); });
}

void Races::check_writes(const Access& access, Mask same_bytes) {
  Cursor cursor = access.region.cursor();
  Followed writes, reads, polls;
  auto judge = [&](const Cell& cell, Mask lanes) -> Change {
    const int lane = first_lane(lanes);
    if (lanes != bit(lane) || !follows(access, lane, cell.write, writes) || !follows(access, lane, cell.reads, reads))
      return {};
    return {lanes,
            {cell.write, push(access, {}, lanes), what_matters(cell.write, writes.head), 0},
            {cell.reads, {}, what_matters(cell.reads, reads.head), 0}};
  };
  auto one_by_one = [&](u64, Mask lanes) {
    each_lane(lanes, [&](int lane) { check_write(access, cursor, lane, same_bytes >> lane & 1, false, polls); });
  };
  if (access.in.strong()) one_by_one(0, access.lanes);
  else each_run(access, cursor, judge, one_by_one);
}

}  // namespace ws
