#include "operations.h"

#include <stdexcept>
#include <string>

#include "forms.h"

namespace ws {
namespace {

bool counts(const Instr& in, int results, int sources) { return in.nd == results && in.ns == sources; }

template <class E>
bool form_is(const Instr& in) {
  return in.form < kMemberCount<E>;
}

bool access_fits(const Instr& in, u32 widest) {
  return std::has_single_bit(in.width) && in.width <= widest && std::has_single_bit(in.count) && in.bytes() <= 32;
}

bool alu_fits(const Instr& in) {
  return in.form < alu_forms().size() &&
         counts(in, alu_forms()[in.form].result_words, alu_forms()[in.form].source_words);
}

// A's Number plus 16 times B's, each of eight bits or more.
bool are_wide_numbers(u32 form) {
  auto wide = [](u32 number) { return number <= u32(Number::E5m2) || number - u32(Number::S8) < 2; };
  return wide(form % 16) && wide(form / 16);
}

bool is_atomic_form(u32 index) { return index < atomic_forms().size(); }

bool is_atomic_access(const Instr& in) {
  return is_atomic_form(in.form) && access_fits(in, 8) && in.width == atomic_forms()[in.form].width;
}

bool atomic_fits(const Instr& in) {
  const int words = in.count * (in.width == 8 ? 2 : 1);
  return is_atomic_access(in) && in.strong() && (in.nd == 0 || in.nd == words) &&
         in.ns == 2 + words * atomic_forms()[in.form].operands();
}

constexpr Operands ptx(const char* opcode, const char* results = "", const char* sources = "") {
  return {nullptr, {opcode, results, sources}};
}

constexpr Operands checked_by(bool (*fit)(const Instr&)) { return {fit, {}}; }

constexpr Operation kOperations[] = {
#define FITS(condition) checked_by([]([[maybe_unused]] const Instr& in) -> bool { return condition; })
#define OP(name, handler, issue, traits, operands) {Op::name, #name, traits, operands},
#include "operations.inc"
#undef OP
#undef FITS
};

int total_words(std::string_view letters) {
  int words = 0;
  for (const char letter : letters) words += words_of(letter);
  return words;
}

bool operands_fit(const Instr& in) {
  const auto& [fit, syntax] = kOperations[int(in.op)].operands;
  return fit ? fit(in) : counts(in, total_words(syntax.results), total_words(syntax.sources));
}

}  // namespace

std::span<const Operation> operations() { return kOperations; }

void validate(const Kernel& kernel) {
  const std::vector<Instr>& code = kernel.code;
  auto writable = [&](Slot slot) { return slot >= 0 && u32(slot) < kernel.slots; };
  auto readable = [&](Slot slot) { return writable(slot) || (slot < 0 && size_t(~slot) < kernel.constants.size()); };
  if (code.empty() || code.back().op != Op::Exit || code.back().guard != kNoGuard)
    throw std::invalid_argument("a kernel must end with an unconditional exit");
  if (kernel.slots > 16384 || kernel.static_shared > (1u << 20) || kernel.local_bytes > (1u << 16))
    throw std::invalid_argument("the kernel needs more registers, shared or local memory than the emulator allows");
  for (Slot slot : kernel.undefined)
    if (!writable(slot)) throw std::invalid_argument("an undefined register is out of range");
  for (const u32 index : kernel.shared_constants)
    if (index >= kernel.constants.size()) throw std::invalid_argument("a shared address is out of range");
  for (size_t pc = 0; pc < code.size(); ++pc) {
    const Instr& in = code[pc];
    bool ok = operands_fit(in) && (in.guard == kNoGuard || readable(in.guard)) &&
              (in.op != Op::Branch || in.target < code.size());
    for (int i = 0; i < in.nd; ++i) ok = ok && writable(in.d[i]);
    for (int i = 0; i < in.ns; ++i) ok = ok && readable(in.s[i]);
    if (!ok) throw std::invalid_argument("instruction " + std::to_string(pc) + " has operands that do not fit it");
  }
}

}  // namespace ws
