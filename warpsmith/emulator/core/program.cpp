#include "program.h"

#include <stdexcept>
#include <string>

#include "alu.h"

namespace ws {
namespace {

bool access_fits(const Instr& in, u32 widest) {
  return std::has_single_bit(in.width) && in.width <= widest && std::has_single_bit(in.count) && in.bytes() <= 32;
}

bool operands_fit(const Instr& in, size_t code_size) {
  auto counts = [&](int nd, int ns) { return in.nd == nd && in.ns == ns; };
  switch (in.op) {
    case Op::Alu:
      return in.form < alu_forms().size() &&
             counts(alu_forms()[in.form].result_words, alu_forms()[in.form].source_words);
    case Op::Special: return counts(1, 0) && in.form <= u16(Special::LanemaskGe);
    case Op::Load: return access_fits(in, 4) && counts(in.count, 2);
    case Op::Store: return access_fits(in, 4) && counts(0, 2 + in.count);
    case Op::Atomic: {
      if (in.form >= atomic_forms().size() || !access_fits(in, 8) || in.scope == Scope::Weak) return false;
      const AtomicForm& form = atomic_forms()[in.form];
      int words = in.count * (in.width == 8 ? 2 : 1);
      return in.width == form.width && (in.nd == 0 || in.nd == words) && in.ns == 2 + words * form.operands;
    }
    case Op::CopyAsync: return access_fits(in, 4) && counts(0, 5);
    case Op::WaitAsync:
    case Op::WaitBulk: return in.offset >= 0;
    case Op::Fence: return in.scope != Scope::Weak;
    case Op::LoadReduce:
      return in.form < atomic_forms().size() && access_fits(in, 8) && in.width == atomic_forms()[in.form].width &&
             in.width >= 4 && counts(in.bytes() / 4, 2);
    case Op::BarrierInit:
    case Op::TensorAlloc:
    case Op::TensorFree: return counts(0, 2);
    case Op::BarrierInval: return counts(0, 1);
    case Op::Arrive: return counts(1, 3) && in.form <= u16(Arrival::AfterMma) && in.scope != Scope::Weak;
    case Op::PhaseWait: return counts(1, 2) && in.scope != Scope::Weak;
    case Op::StoreAsync:
      return access_fits(in, 4) && in.width == 4 && counts(0, 2 + in.count) && in.form < atomic_forms().size();
    case Op::BulkCopy: return counts(0, 7) && in.target < atomic_forms().size() && in.form <= u16(Space::SharedCluster);
    case Op::TensorCopy: return in.nd == 0 && in.ns > 5;
    case Op::TensorMma: return counts(0, 9) && in.form <= u16(MmaKind::Mxf4Block16) && in.offset >= 0 && in.offset < 16;
    case Op::TensorFill: return counts(0, 3) && in.form <= u16(FillShape::S32x128);
    case Op::LoadMatrix: return in.bytes() == 16 && in.nd >= 1 && in.nd <= 4 && in.ns == 2;
    case Op::StoreMatrix: return in.bytes() == 16 && in.nd == 0 && in.ns >= 3 && in.ns <= 6;
    case Op::MoveMatrix: return counts(1, 1);
    case Op::Mma: return in.count >= 1 && in.count <= 2 && counts(4, 4 + 3 * in.count) && in.form % 8 <= 4 && in.form / 8 <= 4;
    case Op::TensorLoad: return in.nd >= 1 && in.ns == 1 && in.form <= u16(TensorShape::S16x32x2) && in.target < 128;
    case Op::TensorStore: return in.nd == 0 && in.ns >= 2 && in.form <= u16(TensorShape::S16x32x2) && in.target < 128;
    case Op::Branch: return in.target < code_size;
    case Op::Collective: return counts(2, 4) && in.form <= u16(Collective::ReduxMaxF32);
    case Op::Barrier: return counts(1, 3) && in.form <= u16(BarrierMode::Or);
    default: return true;
  }
}

}  // namespace

void Kernel::validate() const {
  auto writable = [&](Slot slot) { return slot >= 0 && u32(slot) < slots; };
  auto readable = [&](Slot slot) { return writable(slot) || (slot < 0 && size_t(~slot) < constants.size()); };
  if (code.empty() || code.back().op != Op::Exit || code.back().guard != kNoGuard)
    throw std::invalid_argument("a kernel must end with an unconditional exit");
  if (slots > 16384 || static_shared > (1u << 20) || local_bytes > (1u << 16))
    throw std::invalid_argument("the kernel needs more registers, shared or local memory than the emulator allows");
  for (Slot slot : undefined)
    if (!writable(slot)) throw std::invalid_argument("an undefined register is out of range");
  for (size_t pc = 0; pc < code.size(); ++pc) {
    const Instr& in = code[pc];
    bool ok = operands_fit(in, code.size()) && (in.guard == kNoGuard || readable(in.guard));
    for (int i = 0; i < in.nd; ++i) ok = ok && writable(in.d[i]);
    for (int i = 0; i < in.ns; ++i) ok = ok && readable(in.s[i]);
    if (!ok) throw std::invalid_argument("instruction " + std::to_string(pc) + " has operands that do not fit it");
  }
}

}  // namespace ws
