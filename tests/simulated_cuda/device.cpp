// The only translation unit, since torch's headers take most of the build time. Its functions are
// the ones that library.py declares. They must not throw: ctypes cannot catch an exception.
#include "cards.h"
#include "operators.h"
#include "registration.h"

using simulated::machine;

extern "C" {

void add_card() {
  int device = machine.cards.size();
  machine.cards.push_back({simulated::CachingAllocator(device), at::Generator()});
}

void set_generator(int device, c10::GeneratorImpl* generator) {
  auto shared = c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator);
  machine.cards[device].generator = at::Generator(std::move(shared));
}

int get_device() {
  return simulated::current_device;
}

void set_device(int device) {
  simulated::current_device = device;
}

int64_t get_capacity(int device) {
  std::lock_guard held(machine.lock);
  return machine.cards[device].memory.capacity;
}

void set_capacity(int device, int64_t size) {
  std::lock_guard held(machine.lock);
  machine.cards[device].memory.capacity = size;
}

double get_fraction(int device) {
  std::lock_guard held(machine.lock);
  return machine.cards[device].memory.allowed_fraction;
}

void set_fraction(int device, double fraction) {
  std::lock_guard held(machine.lock);
  machine.cards[device].memory.allowed_fraction = fraction;
}

simulated::Statistics get_statistics(int device) {
  std::lock_guard held(machine.lock);
  return machine.cards[device].memory.statistics();
}

void reset_peaks(int device) {
  std::lock_guard held(machine.lock);
  machine.cards[device].memory.reset_peaks();
}

void reset_counts(int device) {
  std::lock_guard held(machine.lock);
  machine.cards[device].memory.reset_counts();
}

void empty_cache() {
  std::lock_guard held(machine.lock);
  for (simulated::Card& card : machine.cards) {
    card.memory.empty_cache();
  }
}

}  // extern "C"
