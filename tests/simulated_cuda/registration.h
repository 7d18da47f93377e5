// Tells torch that CUDA is present, and how to select a card. Each card has one stream, and every
// operator has finished when it returns, so there is nothing to wait for.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "cards.h"

namespace simulated {

struct DeviceSelector : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override {
    return {c10::kCUDA, current_device};
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }

  void setDevice(c10::Device device) const override {
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return machine.cards.size();
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return getStream(device);
  }

  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream;
  }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}

  void block(void*, const c10::Stream&) const override {}

  void synchronizeDevice(c10::DeviceIndex) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, DeviceSelector);

}  // namespace simulated

namespace at {

// torch looks its hooks up by this class name.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}

  void init() const override {}

  bool hasCUDA() const override {
    return true;
  }

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return true;
  }

  bool hasPrimaryContext(DeviceIndex) const override {
    return true;
  }

  DeviceIndex deviceCount() const override {
    return simulated::machine.cards.size();
  }

  DeviceIndex getCurrentDevice() const override {
    return simulated::current_device;
  }

  Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetCPUAllocator();
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
REGISTER_ALLOCATOR(kCUDA, &simulated::device_allocator)

}  // namespace at
