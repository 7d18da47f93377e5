// Operators for the CUDA dispatch key. Those that create, view or copy storage are written here.
// Every other one copies its arguments to the host, runs there, and copies the results back.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "cards.h"

namespace simulated {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

// Larger writes are dropped, so that a test can fill a card without writing gigabytes to disk.
constexpr int64_t kLargestFill = 8 * kMiB;
constexpr int64_t kLargestCopyWithinDevices = 64 * kMiB;

constexpr c10::DispatchKeySet kCudaKeys(c10::DispatchKey::CUDA);

// The same bytes as a CPU tensor, without a copy.
inline Tensor seen_from_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor;
  }
  auto on_host = tensor.options().device(at::kCPU);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), on_host);
}

inline Tensor empty(
    IntArrayRef sizes,
    optional<at::ScalarType> dtype,
    optional<at::Layout> /*layout*/,
    optional<at::Device> device,
    optional<bool> /*pin_memory*/,
    optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard selected(device);
  return at::detail::empty_generic(
      sizes, &device_allocator, kCudaKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(
    IntArrayRef sizes,
    IntArrayRef strides,
    optional<at::ScalarType> dtype,
    optional<at::Layout> /*layout*/,
    optional<at::Device> device,
    optional<bool> /*pin_memory*/) {
  c10::OptionalDeviceGuard selected(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, kCudaKeys, c10::dtype_or_default(dtype));
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool /*non_blocking*/) {
  bool within_devices = target.is_cuda() && source.is_cuda();
  bool dropped = within_devices && target.nbytes() > kLargestCopyWithinDevices;
  if (target.numel() > 0 && !dropped) {
    seen_from_host(target).copy_(seen_from_host(source));
  }
  return target;
}

inline Tensor& fill(Tensor& tensor, const at::Scalar& value) {
  if (tensor.numel() > 0 && tensor.nbytes() <= kLargestFill) {
    seen_from_host(tensor).fill_(value);
  }
  return tensor;
}

inline void grow_storage(const at::Storage& storage, size_t size) {
  c10::DeviceGuard selected(storage.device());
  c10::DataPtr larger = device_allocator.allocate(size);
  if (storage.nbytes() > 0) {
    std::memcpy(larger.get(), storage.data(), storage.nbytes());
  }
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(size);
}

inline const Tensor& resize(
    const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() == sizes) {
    return tensor;
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t needed = tensor.nbytes() + tensor.storage_offset() * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) {
    grow_storage(tensor.storage(), needed);
  }
  return tensor;
}

// How torch's CPU fallback writes to the arguments that an operator changes.
inline Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  resize(target, source.sizes(), std::nullopt);
  if (target.numel() > 0) {
    seen_from_host(target).copy_(seen_from_host(source));
  }
  return target;
}

inline Tensor& set_to_part_of_storage(
    Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  c10::TensorImpl* fields = tensor.unsafeGetTensorImpl();
  fields->set_storage_keep_dtype(std::move(storage));
  fields->set_storage_offset(offset);
  if (strides.empty()) {
    fields->set_sizes_contiguous(sizes);
  } else {
    fields->set_sizes_and_strides(sizes, strides);
  }
  return tensor;
}

inline Tensor& set_to_storage(Tensor& tensor, at::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_to_part_of_storage(tensor, std::move(storage), 0, {length}, {});
}

// Its schema does not say that it changes the running statistics, so torch's CPU fallback would
// not copy them back.
inline std::tuple<Tensor, Tensor, Tensor> batch_norm(
    const Tensor& input,
    const optional<Tensor>& weight,
    const optional<Tensor>& bias,
    const optional<Tensor>& running_mean,
    const optional<Tensor>& running_variance,
    bool training,
    double momentum,
    double epsilon) {
  auto [output, mean, inverse_deviation] = at::native_batch_norm(
      seen_from_host(input),
      seen_from_host(weight.value_or(Tensor())),
      seen_from_host(bias.value_or(Tensor())),
      seen_from_host(running_mean.value_or(Tensor())),
      seen_from_host(running_variance.value_or(Tensor())),
      training,
      momentum,
      epsilon);
  at::Device device = input.device();
  return {output.to(device), mean.to(device), inverse_deviation.to(device)};
}

// While it lives, CPU kernels draw from a card's random state and the host's is set aside.
// Otherwise a checkpoint that forgot the card's state would still resume exactly.
class DrawingFromCard {
 public:
  explicit DrawingFromCard(const Card& card) : card_generator_(card.generator) {
    exchange_states();
  }

  ~DrawingFromCard() {
    exchange_states();
  }

 private:
  void exchange_states() {
    at::Generator host_generator = at::detail::getDefaultCPUGenerator();
    std::lock_guard held(host_generator.mutex());
    Tensor host_state = host_generator.get_state();
    host_generator.set_state(card_generator_.get_state());
    card_generator_.set_state(host_state);
  }

  at::Generator card_generator_;
};

inline int device_of_arguments(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor() && argument.toTensor().is_cuda()) {
      return argument.toTensor().get_device();
    }
  }
  return current_device;
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  optional<DrawingFromCard> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    drawing.emplace(card_at(device_of_arguments(op, *stack)));
  }
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", simulated::empty);
  library.impl("empty_strided", simulated::empty_strided);
  library.impl("copy_", simulated::copy);
  library.impl("fill_.Scalar", simulated::fill);
  library.impl("resize_", simulated::resize);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("set_.source_Storage", set_to_storage);
  library.impl("set_.source_Storage_storage_offset", set_to_part_of_storage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("native_batch_norm", simulated::batch_norm);

  // torch's generic kernel takes precedence over the catch-all below, and gives it an output to
  // fill, which the CPU kernel then shrinks: the loss would keep a block the size of its input.
  library.impl("mse_loss", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

}  // namespace simulated
