// One kernel for every operation: it checks what CUDA would, and then calls the CPU's. A graph is a list of its calls.
#pragma once
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "tensors.h"

namespace emulated {
inline std::set<std::string> nondeterministic;

inline bool has_any(const std::string& text, std::initializer_list<const char*> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](const char* part) { return text.find(part) != text.npos; });
}

// Kernels on the host's side of the emulator are hidden from autograd, autocast and dispatch modes.
struct Below : impl::ExcludeDispatchKeyGuard {
  Below() : ExcludeDispatchKeyGuard(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset | python_ks) {}
};

inline void swap_generators(int card) {
  auto host = at::detail::getDefaultCPUGenerator();
  Tensor state = host.get_state();
  host.set_state(generator(card).get_state());
  generator(card).set_state(state);
}

inline void run_on_host(const OperatorHandle& op, DispatchKey key, Stack* stack, int card) {
  Below below;
  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators(card);
  try {
    op.redispatchBoxed(DispatchKeySet(key), stack);
  } catch (const Error& error) {
    if (draws) swap_generators(card);
    // A card finds a bad index only while it runs the kernel, and its context is then lost.
    asserted |= has_any(error.msg(), {"is out of bounds", "index out of range in self"});
    use_card(card);
    throw;
  }
  if (draws) swap_generators(card);
}

struct Graph {
  struct Call {
    OperatorHandle op;
    Stack arguments, results;
  };
  int card = current_card;
  std::vector<Call> calls;
  std::vector<Tensor> read, written;              // on the card, without their autograd history
  std::vector<std::pair<Tensor, Tensor>> before;  // on the host: what the capture overwrote, and its values

  // A capture runs nothing, so what the emulator's kernels changed is put back.
  void end_capture() {
    Below below;
    for (auto each = before.rbegin(); each != before.rend(); ++each) {
      if (each->first.sizes() == each->second.sizes()) each->first.copy_(each->second);
    }
    before.clear();
  }

  void replay() {
    std::vector<Uses*> reads, writes;
    for (auto& each : read) add_uses(reads, each);
    for (auto& each : written) add_uses(writes, each);
    order.launch(current_stream(Device(kCUDA, card)), "a graph", reads, writes);
    Below below;
    for (auto& call : calls) {
      Stack stack = call.arguments;
      run_on_host(call.op, DispatchKey::CPU, &stack, card);
      auto fresh = tensors_in(stack), kept = tensors_in(call.results);
      for (size_t at = 0; at < kept.size(); at++) {
        if (!kept[at].is_same(fresh[at])) kept[at].copy_(fresh[at]);
      }
    }
  }
};

inline Graph* captured = nullptr;

// One call's arguments, with a host twin in the place of each tensor on a card.
class Launch {
 public:
  struct Argument {
    Tensor on_card, on_host;
    bool written;
  };
  const std::string& name;
  std::vector<Argument> arguments;
  std::vector<Tensor> host_tensors;
  Stack call;
  bool waits, has_sparse = false;

  Launch(const OperatorHandle& op, Stack* stack) : name(op.schema().name()), op_(op) {
    auto& formals = op.schema().arguments();
    size_t first = stack->size() - formals.size();
    waits = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !indexes()) ||
            name == "aten::_coalesce";
    for (size_t at = 0; at < formals.size(); at++) {
      const IValue& value = (*stack)[first + at];
      if (value.isDevice() && value.toDevice().is_cuda()) {
        device_ = with_index(value.toDevice());
        call.push_back(Device(kCPU));
      } else {
        call.push_back(mapped(value, [&](const Tensor& tensor) { return take(tensor, formals[at]); }));
      }
    }
    stack->resize(first);
    use_card(device().index());
  }

  Device device() const { return device_.value_or(Device(kCUDA, current_card)); }

  void enqueue(const Stream& stream) {
    std::vector<Uses*> reads, writes;
    for (auto& each : arguments) add_uses(each.written ? writes : reads, each.on_card);
    order.launch(stream, name, reads, writes);
  }

  // Puts the results on the stack, and returns those that are new.
  std::vector<Tensor> hand_back(Stack* stack) {
    std::vector<Tensor> made;
    for (auto& each : arguments) {
      if (each.written) follow_resize(each.on_card, each.on_host);
    }
    for (auto& value : call) {
      stack->push_back(mapped(value, [&](const Tensor& result) -> Tensor {
        for (auto& each : arguments) {
          if (each.on_host.is_same(result)) return each.on_card;
        }
        for (auto& each : host_tensors) {
          if (each.is_same(result)) return result;
        }
        return made.emplace_back(relabelled(result, device()));
      }));
    }
    return made;
  }

 private:
  bool indexes() const { return name == "aten::index" || has_any(name, {"index_put"}); }

  bool may_be_on_host(const Tensor& tensor, bool is_index, bool written) const {
    if (has_any(name, {"aten::copy_"}) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return true;
    if (name == "aten::cat") return !tensor.numel();
    bool takes_scalars =
        op_.hasTag(at::Tag::pointwise) || indexes() || has_any(name, {"fill", "_fused_", "_foreach", "where", "lerp"});
    return !written && (is_index || (takes_scalars && tensor.dim() == 0));
  }

  Tensor take(const Tensor& tensor, const c10::Argument& formal) {
    // Batch norm's schema does not say that it writes its statistics.
    bool written = (formal.alias_info() && formal.alias_info()->isWrite()) || formal.name().starts_with("running_");
    bool is_index = indexes() && formal.name() == "indices";
    waits |= is_index && (!tensor.is_cuda() || tensor.scalar_type() == kBool);
    has_sparse |= tensor.is_sparse();
    if (!tensor.is_cuda()) {
      TORCH_CHECK(may_be_on_host(tensor, is_index, written), "Expected all tensors to be on the same device, but got ",
                  formal.name(), " is on cpu, in ", name);
      return host_tensors.emplace_back(tensor);
    }
    TORCH_CHECK(name == "aten::copy_" || !device_ || *device_ == tensor.device(),
                "Expected all tensors to be on the same device, but found ", *device_, " and ", tensor.device(), " in ",
                name);
    device_ = tensor.device();
    for (auto& each : arguments) {
      if (each.on_card.is_same(tensor)) {
        each.written |= written;
        return each.on_host;
      }
    }
    return arguments.emplace_back(tensor, relabelled(tensor, kCPU), written).on_host;
  }

  const OperatorHandle& op_;
  std::optional<Device> device_;
};

// Until the host has waited, the target of a copy that does not block holds garbage.
inline void hold_back(const Tensor& target, const Stream& stream) {
  Below below;
  Tensor view = target.alias(), values = target.clone();
  view.fill_(view.is_floating_point() ? NAN : 1.0);
  order.on_arrival(stream, [view, values] {
    Below below;
    view.copy_(values);
  });
}

inline void kernel(const OperatorHandle& op, Stack* stack) {
  Launch launch(op, stack);
  Stream stream = current_stream(launch.device());
  if (nondeterministic.count(launch.name)) at::globalContext().alertNotDeterministic(launch.name.substr(6) + "_cuda");
  std::optional<Tensor> in_flight;
  std::string wait = launch.waits ? launch.name : "";
  if (launch.name == "aten::copy_" && !launch.host_tensors.empty() && launch.host_tensors[0].numel()) {
    Tensor host = launch.host_tensors[0];
    bool to_host = host.is_same(launch.call[0].toTensor());
    // Only pinned memory can be copied while the host goes on.
    if (!launch.call[2].toBool() || !PinnedMemory::holds(host.data_ptr())) {
      wait = to_host ? "copy to the host" : "copy to the device";
    } else if (to_host) {
      in_flight = host;
    }
    if (!to_host) order.deliver_to(stream);
  }
  if (!wait.empty()) note_wait(wait);
  Stack arguments;
  if (captured) {
    arguments = launch.call;
    for (auto& each : launch.arguments) {
      (each.written ? captured->written : captured->read).push_back(each.on_card.variable_data());
      if (each.written) captured->before.emplace_back(each.on_host.alias(), each.on_host.clone());
    }
  } else {
    // A copy between two cards is ordered with the current streams of both.
    for (auto& each : launch.arguments) order.stream_waits(stream, order.now(current_stream(each.on_card.device())));
    launch.enqueue(stream);
    for (auto& each : launch.arguments) order.stream_waits(current_stream(each.on_card.device()), order.now(stream));
  }
  if (!wait.empty()) order.host_waits(order.now(stream));
  run_on_host(op, launch.has_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU, &launch.call, launch.device().index());
  if (in_flight && !captured) hold_back(*in_flight, stream);
  if (captured) captured->calls.push_back({op, arguments, launch.call});
  std::vector<Uses*> made;
  for (auto& each : launch.hand_back(stack)) {
    if (captured) captured->written.push_back(each.variable_data());
    else add_uses(made, each);
  }
  if (!made.empty()) order.launch(stream, launch.name, {}, made);
}
}  // namespace emulated
