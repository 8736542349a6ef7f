// Memory for the many small things that a run makes and frees together.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <memory_resource>

#include "lanes.h"

namespace ws {

constexpr size_t kHugePage = 1 << 21;

// Asks for huge pages under a large block. Small ones would cost a run a tenth of its time in page faults.
class HugePages final : public std::pmr::memory_resource {
 public:
  static HugePages* get() {
    static HugePages resource;
    return &resource;
  }

 private:
  void* do_allocate(size_t bytes, size_t alignment) override {
    void* block = nullptr;
    if (posix_memalign(&block, bytes >= kHugePage ? kHugePage : std::max(alignment, sizeof(void*)), bytes))
      throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (bytes >= kHugePage) madvise(block, bytes, MADV_HUGEPAGE);
#endif
    return block;
  }
  void do_deallocate(void* block, size_t, size_t) override { std::free(block); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

// Hands out memory in order from ever larger blocks, and frees it all at its end.
class Arena : public std::pmr::monotonic_buffer_resource {
 public:
  Arena() : monotonic_buffer_resource(1 << 14, HugePages::get()) {}

  template <class T>
  T* make(size_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    T* first = static_cast<T*>(allocate(count * sizeof(T), 64));
    std::uninitialized_value_construct_n(first, count);
    return first;
  }
};

}  // namespace ws
