// The same bytes as a tensor on a card and as one on the host.
#pragma once
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "device.h"

namespace emulated {
using at::Tensor;

inline DataPtr as_host_memory(const Storage& storage) {
  auto release = [](void* held) { delete static_cast<Storage*>(held); };
  return {storage.mutable_data(), new Storage(storage), release, Device(kCPU)};
}

inline at::SparseTensorImpl* sparse(const Tensor& tensor) {
  return static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline Tensor relabelled(const Tensor& tensor, Device device);

inline void take_sparse_parts(const Tensor& target, const Tensor& source, Device device) {
  auto* from = sparse(source);
  sparse(target)->raw_resize_(from->sparse_dim(), from->dense_dim(), source.sizes());
  sparse(target)->set_indices_and_values_unsafe(relabelled(from->indices(), device), relabelled(from->values(), device));
  sparse(target)->set_coalesced(from->coalesced());
}

inline Tensor relabelled(const Tensor& tensor, Device device) {
  if (tensor.is_sparse()) {
    DeviceGuard guard(device);
    DispatchKeySet keys(device.is_cpu() ? DispatchKey::SparseCPU : DispatchKey::SparseCUDA);
    auto result = at::detail::make_tensor<at::SparseTensorImpl>(keys, tensor.dtype());
    take_sparse_parts(result, tensor, device);
    return result;
  }
  DataPtr data = device.is_cpu() ? as_host_memory(tensor.storage()) : as_allocation(tensor.storage(), device);
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &device_memory;
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data), allocator, true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

// A kernel may have resized an argument that it writes, and given it new memory.
inline void follow_resize(const Tensor& on_card, const Tensor& on_host) {
  if (on_card.is_sparse()) return take_sparse_parts(on_card, on_host, on_card.device());
  if (on_host.storage().data() != on_card.storage().data()) {
    size_t bytes = on_host.storage().nbytes();
    DataPtr grown = on_host.storage().set_data_ptr(DataPtr(nullptr, Device(kCPU)));
    Storage owner(Storage::use_byte_size_t(), bytes, std::move(grown));
    on_card.storage().set_data_ptr_noswap(as_allocation(owner, on_card.device()));
    on_card.storage().set_nbytes(bytes);
    on_host.storage().set_data_ptr_noswap(as_host_memory(on_card.storage()));
  }
  if (on_host.sizes() != on_card.sizes() || on_host.strides() != on_card.strides()) {
    on_card.unsafeGetTensorImpl()->set_sizes_and_strides(on_host.sizes(), on_host.strides(), on_host.storage_offset());
  }
}

inline void add_uses(std::vector<Uses*>& uses, const Tensor& on_card) {
  Tensor dense = on_card.is_sparse() ? sparse(on_card)->values() : on_card;
  Block* block = Block::of(dense.storage().data_ptr());
  if (block && dense.numel()) uses.push_back(&block->uses);
}

// `change` for each tensor in an argument or a result, however deep its lists.
inline IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); at++) list.set(at, mapped(list.get(at), change));
  return list;
}

inline std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> found;
  for (auto& each : values) mapped(each, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  return found;
}
}  // namespace emulated
