#include "alu.h"

namespace ws {
namespace {

void mark_words(std::string_view letters, u8& words, u8& f32_words) {
  for (char letter : letters)
    for (int n = words_of(letter); n > 0; --n) f32_words |= u8(letter == 'f' || letter == 'F') << words++;
}

}  // namespace

void FormTable::push(const std::string& name, const Code& code, Spread spread, Round mode) {
  AluForm& form = forms.emplace_back(AluForm{name, code.results, code.sources, code.run, mode, spread});
  form.moves = name.starts_with("mov.");
  mark_words(form.results, form.result_words, form.f32_results);
  mark_words(form.sources, form.source_words, form.f32_sources);
}

void FormTable::push_rounded(const char* prefix, const char* letter, const std::string& suffix, const Code& code,
                             Round first) {
  static const char* const names[] = {".rn", ".rz", ".rm", ".rp"};
  for (int mode = int(first); mode < 4; ++mode)
    push(std::string(prefix) + names[mode] + letter + suffix, code, Spread::Whole, Round(mode));
}

const std::vector<AluForm>& alu_forms() {
  static const std::vector<AluForm> forms = [] {
    FormTable table;
    add_integer_forms(table);
    add_float_forms(table);
    add_approximate_forms(table);
    add_conversion_forms(table);
    add_narrow_forms(table);
    return table.forms;
  }();
  return forms;
}

}  // namespace ws
