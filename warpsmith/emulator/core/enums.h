// Enums that carry their members' names, so that the bindings need no second list of them.
#pragma once

#include <string_view>

namespace ws {

// Takes the first word off `text`. Spaces and commas part the words.
constexpr std::string_view take_word(std::string_view& text) {
  auto parts = [&](size_t at) { return text[at] == ' ' || text[at] == ','; };
  size_t start = 0;
  while (start < text.size() && parts(start)) ++start;
  size_t end = start;
  while (end < text.size() && !parts(end)) ++end;
  const std::string_view word(text.data() + start, end - start);
  text.remove_prefix(end);
  return word;
}

constexpr size_t count_words(std::string_view text) {
  size_t count = 0;
  while (!take_word(text).empty()) ++count;
  return count;
}

// Python knows the members by `spellings`, in order. They are mostly PTX's, so that the lowering can look them up.
#define WS_SPELLED_ENUM(Name, Base, spellings, ...)                   \
  enum class Name : Base { __VA_ARGS__ };                             \
  constexpr std::string_view spellings_of(Name) { return spellings; } \
  static_assert(count_words(spellings) == count_words(#__VA_ARGS__))

// Python knows the members by their own names.
#define WS_ENUM(Name, Base, ...) WS_SPELLED_ENUM(Name, Base, #__VA_ARGS__, __VA_ARGS__)

template <class E>
constexpr size_t kMemberCount = count_words(spellings_of(E{}));

template <class E>
constexpr std::string_view spelling(E member) {
  std::string_view rest = spellings_of(member);
  for (size_t i = 0; i < size_t(member); ++i) take_word(rest);
  return take_word(rest);
}

}  // namespace ws
