// The cards of the process, and the allocator through which torch reaches them.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "caching_allocator.h"

namespace simulated {

struct Card {
  CachingAllocator memory;
  at::Generator generator;
};

struct Machine {
  std::mutex lock;
  std::deque<Card> cards;
  std::unordered_map<void*, std::pair<Card*, Block*>> blocks_in_use;
};

// Never destroyed: tensors are still being freed while the process exits.
inline Machine& machine = *new Machine;

inline thread_local c10::DeviceIndex current_device = 0;

inline Card& card_at(int device) {
  TORCH_CHECK(device >= 0 && device < std::ssize(machine.cards), "invalid device ordinal");
  return machine.cards[device];
}

class DeviceAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    c10::Device device(c10::kCUDA, current_device);
    if (size == 0) {
      return {nullptr, nullptr, release, device};
    }
    std::lock_guard held(machine.lock);
    Card& card = card_at(current_device);
    Block* block = card.memory.allocate(size);
    machine.blocks_in_use[block->address] = {&card, block};
    return {block->address, block->address, release, device};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return release;
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }

 private:
  static void release(void* address) {
    if (address == nullptr) {
      return;
    }
    std::lock_guard held(machine.lock);
    auto [card, block] = machine.blocks_in_use.at(address);
    machine.blocks_in_use.erase(address);
    card->memory.free(block);
  }
};

inline DeviceAllocator& device_allocator = *new DeviceAllocator;

}  // namespace simulated
