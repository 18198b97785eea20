// Collectives on tensors of a card. gloo moves the bytes at once, and a stream of the group's own stands for NCCL's.
#pragma once
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "kernels.h"

namespace emulated {
inline std::map<std::string, std::optional<Stream>> nccl_groups;  // by name, with a stream after first use

// Waiting for it holds back the current stream, and not the host.
struct Enqueued final : c10d::Work {
  Clock done;
  Device device;
  std::vector<Tensor> outputs;
  intrusive_ptr<ivalue::Future> future;

  Enqueued(const Stream& stream, std::vector<Tensor> outputs)
      : done(order.now(stream)), device(stream.device()), outputs(outputs) {
    StreamGuard guard(stream);
    future = make_intrusive<ivalue::Future>(ListType::create(TensorType::get()), std::vector{device});
    future->markCompleted(IValue(outputs));
  }
  bool isCompleted() override { return true; }
  bool wait(std::chrono::milliseconds) override {
    order.stream_waits(current_stream(device), done);
    return true;
  }
  std::vector<Tensor> result() override { return outputs; }
  intrusive_ptr<ivalue::Future> getFuture() override { return future; }
};

inline void refuse_shared_card(c10d::ProcessGroup& group, Device device) {
  auto store = group.getStore();
  store->set("card of " + std::to_string(group.getRank()), cards[device.index()].uuid);
  std::set<std::string> uuids;
  for (int rank = 0; rank < group.getSize(); rank++) uuids.insert(store->get_to_str("card of " + std::to_string(rank)));
  TORCH_CHECK_WITH(DistBackendError, uuids.size() == group.getSize(), "NCCL error: Duplicate GPU detected");
}

inline void collective(const OperatorHandle& op, Stack* stack) {
  Launch launch(op, stack);
  Device device = launch.device();
  Stream stream = current_stream(device);
  intrusive_ptr<c10d::ProcessGroup> group;
  bool is_async = true;
  for (size_t at = 0; at < launch.call.size(); at++) {
    const std::string& formal = op.schema().arguments()[at].name();
    if (formal == "async_op") is_async = launch.call[at].toBool();
    if (formal != "process_group") continue;
    // The CPU's kernel asks its group for a CPU backend, which one that is NCCL alone does not have.
    group = launch.call[at].toCustomClass<c10d::ProcessGroup>();
    auto twin = make_intrusive<c10d::ProcessGroup>(group->getStore(), group->getRank(), group->getSize());
    twin->setBackend(kCPU, c10d::ProcessGroup::GLOO, group->getBackend(kCUDA));
    twin->setDefaultBackend(c10d::ProcessGroup::GLOO);
    launch.call[at] = twin;
  }
  // Their schemas say nothing of writing. The first argument has the outputs.
  std::vector<Tensor> outputs, all;
  auto first = tensors_in({launch.call[0]});
  for (auto& each : launch.arguments) {
    each.written = std::any_of(first.begin(), first.end(), [&](const Tensor& t) { return t.is_same(each.on_host); });
    all.push_back(each.on_card);
    if (each.written) outputs.push_back(each.on_card);
  }
  auto nccl = nccl_groups.find(group->getGroupName());
  bool is_nccl = nccl != nccl_groups.end();
  if (is_nccl) {
    TORCH_CHECK_WITH(ValueError, !launch.has_sparse, "Tensors must be CUDA and dense");
    if (!nccl->second) {
      refuse_shared_card(*group, device);
      nccl->second = Guard().getNewStream(device, 0);
    }
    if (is_async) {
      order.stream_waits(*nccl->second, order.now(stream));
      stream = *nccl->second;
    }
  }
  report(is_nccl ? "nccl" : "gloo", launch.name.substr(6));
  launch.enqueue(stream);
  if (!is_nccl || launch.name == "c10d::barrier") Guard().synchronizeStream(stream);
  run_on_host(op, launch.has_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU, &launch.call, device.index());
  if (launch.call.empty() || !launch.call.back().isCustomClass()) return;
  launch.call.back().toCustomClass<c10d::Work>()->wait();
  for (auto& each : all) {  // NCCL keeps a collective's tensors alive until it is done
    if (!each.is_sparse()) Guard().recordDataPtrOnStream(each.storage().data_ptr(), stream);
  }
  launch.hand_back(stack);
  stack->back() = intrusive_ptr<c10d::Work>(make_intrusive<Enqueued>(stream, outputs));
}
}  // namespace emulated
