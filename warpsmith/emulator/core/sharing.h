// What the parts need that several host threads use at once.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "lanes.h"

namespace ws {

// While one of these lives anywhere in the process, counts are atomic and SpinLocks lock. A run on one thread pays for
// neither.
class Concurrency {
 public:
  Concurrency() { ++count_; }
  Concurrency(const Concurrency&) = delete;
  ~Concurrency() { --count_; }
  static bool on() { return count_.load(std::memory_order_relaxed); }

 private:
  static inline std::atomic<u32> count_;
};

class SpinLock {
 public:
  void lock() {
    for (u32 tries = 1; Concurrency::on() && std::atomic_ref(held_).exchange(true, std::memory_order_acquire); ++tries)
      if (tries % 64 == 0) std::this_thread::yield();
  }
  void unlock() { std::atomic_ref(held_).store(false, std::memory_order_release); }

 private:
  bool held_ = false;
};

// A shared pointer of one word, whose count is atomic only when it must be.
template <class T>
class Counted {
 public:
  Counted() = default;
  explicit Counted(T value) : box_(new Box{1, std::move(value)}) {}
  Counted(const Counted& other) : box_(other.box_) {
    if (box_) count(1);
  }
  Counted& operator=(Counted other) noexcept { return std::swap(box_, other.box_), *this; }
  ~Counted() {
    if (box_ && !count(-1)) delete box_;
  }

  explicit operator bool() const { return box_; }
  bool operator==(const Counted&) const = default;
  bool unique() const { return box_ && std::atomic_ref(box_->users).load(std::memory_order_acquire) == 1; }
  T& operator*() const { return box_->value; }
  T* operator->() const { return &box_->value; }

 private:
  struct Box {
    i32 users;
    T value;
  };
  i32 count(i32 change) const {
    return Concurrency::on() ? std::atomic_ref(box_->users) += change : box_->users += change;
  }

  Box* box_ = nullptr;
};

// A list that only grows. Its items never move, so one thread may read them while another appends.
template <class T>
class AppendOnly {
 public:
  const T& operator[](u32 index) const {
    const auto [chunk, place] = locate(index);
    return chunks_[chunk][place];
  }

  // Returns the index of the first of `count` adjacent items, which `make` is asked for in turn.
  template <class F>
  u32 append(u32 count, F&& make) {
    const std::lock_guard held(lock_);
    for (u32 i = 0; i < count; ++i) {
      const auto [chunk, place] = locate(size_ + i);
      if (!place) chunks_[chunk] = std::make_unique<T[]>(kFirst << chunk);
      chunks_[chunk][place] = make(size_, i);
    }
    return (size_ += count) - count;
  }
  u32 append(T item) {
    return append(1, [&](u32, u32) { return std::move(item); });
  }

 private:
  static constexpr u64 kFirst = 64;  // each chunk is twice as long as the one before
  static std::pair<int, u64> locate(u32 index) {
    const u64 shifted = index + kFirst;
    return {std::bit_width(shifted) - std::bit_width(kFirst), shifted - std::bit_floor(shifted)};
  }

  std::unique_ptr<T[]> chunks_[27];
  u32 size_ = 0;
  SpinLock lock_;
};

}  // namespace ws
