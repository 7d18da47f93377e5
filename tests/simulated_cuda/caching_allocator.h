// The policy of torch's native CUDA caching allocator, for one card. Segments are taken from the
// card and cut into blocks. A freed block is cached, and only a wholly free segment can be returned.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/Exception.h>
#include <c10/util/error.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <set>
#include <tuple>

namespace simulated {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kGiB = 1 << 30;

// The values in c10/core/AllocatorConfig.h.
constexpr int64_t kSmallestBlock = 512;
constexpr int64_t kLargestSmallBlock = 1 * kMiB;
constexpr int64_t kSmallSegment = 2 * kMiB;
constexpr int64_t kSharedLargeSegment = 20 * kMiB;
constexpr int64_t kSmallestBlockWithOwnSegment = 10 * kMiB;
constexpr int64_t kSegmentRounding = 2 * kMiB;

inline int64_t round_up(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

inline int64_t segment_size_for(int64_t block_size) {
  if (block_size <= kLargestSmallBlock) {
    return kSmallSegment;
  }
  if (block_size < kSmallestBlockWithOwnSegment) {
    return kSharedLargeSegment;
  }
  return round_up(block_size, kSegmentRounding);
}

// A file's pages are in neither malloc's counters nor anonymous RSS, so they do not look like host
// memory, and those that are never written cost nothing.
inline char* map_sparse_file(int64_t size) {
  std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  TORCH_CHECK(file, "cannot create a file for device memory: ", c10::utils::str_error(errno));
  int descriptor = fileno(file.get());
  bool sized = ftruncate(descriptor, size) == 0;
  TORCH_CHECK(sized, "cannot size the file for device memory: ", c10::utils::str_error(errno));
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  TORCH_CHECK(address != MAP_FAILED, "cannot map device memory: ", c10::utils::str_error(errno));
  return static_cast<char*>(address);
}

inline std::string format_size(int64_t size) {
  bool in_gibibytes = size > kGiB;
  double amount = static_cast<double>(size) / (in_gibibytes ? kGiB : kMiB);
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %s", amount, in_gibibytes ? "GiB" : "MiB");
  return text;
}

// Gauge and Statistics are repeated in library.py.
struct Gauge {
  int64_t current = 0;
  int64_t peak = 0;

  void add(int64_t change) {
    current += change;
    peak = std::max(peak, current);
  }
};

struct Statistics {
  Gauge allocated;
  Gauge reserved;
  Gauge inactive_split;
  int64_t retries = 0;
  int64_t failures = 0;
};

struct Block {
  char* address;
  int64_t size;
  int64_t segment_number;
  bool in_small_pool;
  bool cached = false;
  Block* previous = nullptr;  // the neighbours within the segment
  Block* next = nullptr;

  bool is_split() const {
    return previous != nullptr || next != nullptr;
  }
};

// Ties go to the older segment, so that fragmentation does not depend on where mmap put each.
struct SmallestFirst {
  bool operator()(const Block* left, const Block* right) const {
    return std::tie(left->size, left->segment_number, left->address) <
        std::tie(right->size, right->segment_number, right->address);
  }
};

// Not thread-safe: its callers hold a lock.
class CachingAllocator {
 public:
  int64_t capacity = 80 * kGiB;
  double allowed_fraction = 1.0;

  explicit CachingAllocator(int device) : device_(device) {}

  const Statistics& statistics() const {
    return statistics_;
  }

  Block* allocate(int64_t requested) {
    int64_t size = round_up(requested, kSmallestBlock);
    Block* block = take_best_fit(size);
    if (block == nullptr) {
      block = reserve_segment(size);
    }
    cache_surplus(block, size);
    statistics_.allocated.add(block->size);
    return block;
  }

  void free(Block* block) {
    statistics_.allocated.add(-block->size);
    if (block->next != nullptr && block->next->cached) {
      uncache(block->next);
      absorb_next(block);
    }
    if (block->previous != nullptr && block->previous->cached) {
      block = block->previous;
      uncache(block);
      absorb_next(block);
    }
    cache(block);
  }

  void empty_cache() {
    release_free_segments(small_pool_);
    release_free_segments(large_pool_);
  }

  void reset_peaks() {
    statistics_.allocated.peak = statistics_.allocated.current;
    statistics_.reserved.peak = statistics_.reserved.current;
    statistics_.inactive_split.peak = statistics_.inactive_split.current;
  }

  void reset_counts() {
    statistics_.retries = 0;
    statistics_.failures = 0;
  }

 private:
  using Pool = std::set<Block*, SmallestFirst>;

  Pool& pool(bool small) {
    return small ? small_pool_ : large_pool_;
  }

  void cache(Block* block) {
    block->cached = true;
    pool(block->in_small_pool).insert(block);
    if (block->is_split()) {
      statistics_.inactive_split.add(block->size);
    }
  }

  void uncache(Block* block) {
    block->cached = false;
    pool(block->in_small_pool).erase(block);
    if (block->is_split()) {
      statistics_.inactive_split.add(-block->size);
    }
  }

  Block* take_best_fit(int64_t size) {
    Pool& candidates = pool(size <= kLargestSmallBlock);
    Block wanted{.size = size};
    auto found = candidates.lower_bound(&wanted);
    if (found == candidates.end()) {
      return nullptr;
    }
    Block* block = *found;
    uncache(block);
    return block;
  }

  int64_t allowed_bytes() const {
    return static_cast<int64_t>(allowed_fraction * capacity);
  }

  bool has_room_for(int64_t segment_size) const {
    return statistics_.reserved.current + segment_size <= allowed_bytes();
  }

  Block* reserve_segment(int64_t block_size) {
    int64_t size = segment_size_for(block_size);
    if (!has_room_for(size)) {
      statistics_.retries++;
      empty_cache();
    }
    if (!has_room_for(size)) {
      statistics_.failures++;
      C10_THROW_ERROR(OutOfMemoryError, out_of_memory_message(size));
    }
    char* address = map_sparse_file(size);
    statistics_.reserved.add(size);
    return new Block{
        .address = address,
        .size = size,
        .segment_number = ++segments_made_,
        .in_small_pool = block_size <= kLargestSmallBlock,
    };
  }

  void cache_surplus(Block* block, int64_t needed) {
    int64_t surplus = block->size - needed;
    bool worth_splitting =
        block->in_small_pool ? surplus >= kSmallestBlock : surplus > kLargestSmallBlock;
    if (!worth_splitting) {
      return;
    }
    Block* rest = new Block{
        .address = block->address + needed,
        .size = surplus,
        .segment_number = block->segment_number,
        .in_small_pool = block->in_small_pool,
        .previous = block,
        .next = block->next,
    };
    if (rest->next != nullptr) {
      rest->next->previous = rest;
    }
    block->next = rest;
    block->size = needed;
    cache(rest);
  }

  static void absorb_next(Block* block) {
    Block* absorbed = block->next;
    block->size += absorbed->size;
    block->next = absorbed->next;
    if (block->next != nullptr) {
      block->next->previous = block;
    }
    delete absorbed;
  }

  void release_free_segments(Pool& blocks) {
    for (auto position = blocks.begin(); position != blocks.end();) {
      Block* block = *position;
      if (block->is_split()) {
        ++position;
        continue;
      }
      position = blocks.erase(position);
      munmap(block->address, block->size);
      statistics_.reserved.add(-block->size);
      delete block;
    }
  }

  std::string out_of_memory_message(int64_t size) const {
    int64_t allocated = statistics_.allocated.current;
    int64_t reserved = statistics_.reserved.current;
    std::string allowance = allowed_fraction < 1 ? format_size(allowed_bytes()) + " allowed; " : "";
    return c10::str(
        "CUDA out of memory. Tried to allocate ", format_size(size), ". ",
        "GPU ", device_, " has a total capacity of ", format_size(capacity),
        " of which ", format_size(capacity - reserved), " is free. ", allowance,
        "Of the allocated memory ", format_size(allocated), " is allocated by PyTorch, and ",
        format_size(reserved - allocated), " is reserved by PyTorch but unallocated.");
  }

  int device_;
  int64_t segments_made_ = 0;
  Statistics statistics_;
  Pool small_pool_;
  Pool large_pool_;
};

}  // namespace simulated
