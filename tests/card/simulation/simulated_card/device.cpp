// What PyTorch needs of a device and cannot get from Python: memory, a current device, and views.
#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>

namespace at {

// As in CUDA, each thread starts on card 0.
static thread_local DeviceIndex current = 0;
extern "C" int current_card() { return current; }
extern "C" void select_card(int index) { current = index; }

struct CardGuard final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  DeviceIndex deviceCount() const noexcept override { return CARDS; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device card) const override { uncheckedSetDevice(card); }
  void uncheckedSetDevice(Device card) const noexcept override {
    if (card.has_index()) current = card.index();
  }
  Device exchangeDevice(Device card) const override {
    Device before = getDevice();
    setDevice(card);
    return before;
  }
  // Every kernel has finished when its call returns, so streams and events have nothing to do.
  Stream getStream(Device card) const noexcept override { return Stream(Stream::DEFAULT, card); }
  Stream getDefaultStream(Device card) const override { return getStream(card); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, CardGuard);

struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return CARDS; }
  int getNumGPUs() const override { return CARDS; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, CUDAHooks)

// New memory holds NaN, so that a read of a tensor which nothing has written shows.
static struct CardAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    Allocator* host = c10::GetDefaultCPUAllocator();
    DataPtr memory = host->allocate(bytes);
    if (bytes) std::memset(memory.get(), -1, bytes);
    memory.unsafe_set_device({kCUDA, current});
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;
static c10::AllocatorRegisterer<kCUDA> registered(&allocator);

static Tensor empty_on_card(
    IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device> card, std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(card);
  DispatchKeySet keys(DispatchKey::CUDA);
  return detail::empty_generic(size, &allocator, keys, dtype_or_default(dtype), format);
}

static Tensor empty_strided_on_card(
    IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device> card, std::optional<bool>) {
  OptionalDeviceGuard guard(card);
  DispatchKeySet keys(DispatchKey::CUDA);
  return detail::empty_strided_generic(size, stride, &allocator, keys, dtype_or_default(dtype));
}

// A tensor on `device` over the memory of `source`, which it keeps alive.
static Tensor alias_on(const Tensor& source, Device device) {
  DispatchKeySet keys(computeDispatchKey(std::nullopt, source.layout(), device));
  if (source.is_sparse()) {
    Tensor alias = detail::make_tensor<SparseTensorImpl>(keys, source.dtype());
    auto* from = static_cast<SparseTensorImpl*>(source.unsafeGetTensorImpl());
    auto* to = static_cast<SparseTensorImpl*>(alias.unsafeGetTensorImpl());
    to->raw_resize_(from->sparse_dim(), from->dense_dim(), source.sizes());
    to->set_indices_and_values_unsafe(
        alias_on(from->indices(), device), alias_on(from->values(), device));
    to->set_coalesced(from->coalesced());
    return alias;
  }
  auto* kept = new Storage(source.storage());
  auto release = [](void* storage) { delete static_cast<Storage*>(storage); };
  Storage storage({}, kept->nbytes(), DataPtr(kept->mutable_data(), kept, release, device),
                  c10::GetAllocator(device.type()), /*resizable=*/true);
  Tensor alias = detail::make_tensor<TensorImpl>(std::move(storage), keys, source.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(
      source.sizes(), source.strides(), source.storage_offset());
  return alias;
}

TORCH_LIBRARY(card, library) {
  library.def("alias_on", torch::dispatch(DispatchKey::CompositeExplicitAutograd, alias_on));
}

// These only describe memory, and a view must share the very storage of its base.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty_on_card);
  library.impl("empty_strided", empty_strided_on_card);
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("resize_", native::resize_);
  library.impl("set_.source_Tensor", native::set_tensor_);
  library.impl("set_.source_Storage", native::set_);
  library.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
}

}  // namespace at
