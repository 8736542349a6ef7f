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
    case Op::WaitAsync: return in.offset >= 0;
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
