// Registers the emulator with torch, and gives Python its few entry points.
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include "collectives.h"

using namespace emulated;
using std::optional;

namespace {
Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool> pin,
             optional<MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  DeviceGuard guard(*device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_memory, keys, dtype_or_default(dtype));
}

void record_stream(Tensor& tensor, Stream stream) { Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream); }

template <DispatchKey key>
void as_on_host(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(key), stack);
}

// The CPU's own kernel serves where only sizes and strides change.
bool touches_no_data(const OperatorHandle& op) {
  auto& results = op.schema().returns();
  bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
  return is_view || std::set<std::string>{"aten::set_", "aten::resize_", "aten::is_set_to"}.count(op.schema().name());
}

// And for a sparse tensor, wherever it only calls other operations on the dense parts.
bool reads_sparse_data(const std::string& name) {
  return has_any(name, {"aten::_coalesce", "aten::add", "aten::mul", "aten::sparse_mask"}) && name != "aten::_coalesced_";
}

void register_kernels() {
  auto library = [](const char* name, DispatchKey key) {
    return new torch::Library(torch::Library::IMPL, name, key, __FILE__, __LINE__);
  };
  auto *aten = library("aten", DispatchKey::CUDA), *sparse_aten = library("aten", DispatchKey::SparseCUDA);
  auto *c10d = library("c10d", DispatchKey::CUDA), *sparse_c10d = library("c10d", DispatchKey::SparseCUDA);
  aten->impl("empty.memory_format", TORCH_FN(empty));
  aten->impl("empty_strided", TORCH_FN(empty_strided));
  aten->impl("record_stream", TORCH_FN(record_stream));
  // These have one kernel for all devices, which would look for code that only a CUDA build has.
  std::set<std::string> generic{"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  using Function = torch::CppFunction;
  for (auto& each : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(each);
    std::string name = each.name + (each.overload_name.empty() ? "" : "." + each.overload_name);
    auto lacks = [&](DispatchKey cpu, DispatchKey cuda) {
      return op->hasKernelForDispatchKey(cpu) && !op->hasKernelForDispatchKey(cuda);
    };
    if (op && name.starts_with("c10d::") && op->hasKernelForDispatchKey(DispatchKey::CPU)) {
      c10d->impl(name.c_str(), Function::makeFromBoxedFunction<&collective>());
      if (op->hasKernelForDispatchKey(DispatchKey::SparseCPU)) {
        sparse_c10d->impl(name.c_str(), Function::makeFromBoxedFunction<&collective>());
      }
    }
    if (!op || !name.starts_with("aten::")) continue;
    if (lacks(DispatchKey::CPU, DispatchKey::CUDA) || generic.count(each.name)) {
      aten->impl(name.c_str(), touches_no_data(*op) ? Function::makeFromBoxedFunction<&as_on_host<DispatchKey::CPU>>()
                                                    : Function::makeFromBoxedFunction<&kernel>());
    }
    if (lacks(DispatchKey::SparseCPU, DispatchKey::SparseCUDA)) {
      sparse_aten->impl(name.c_str(), reads_sparse_data(each.name)
                                          ? Function::makeFromBoxedFunction<&kernel>()
                                          : Function::makeFromBoxedFunction<&as_on_host<DispatchKey::SparseCPU>>());
    }
  }
}
}  // namespace

extern "C" {
void install(int64_t bytes_of_a_card) {
  capacity = bytes_of_a_card;
  struct Quiet : WarningHandler {  // torch warns of each kernel that is replaced
    void process(const Warning&) override {}
  } quiet;
  WarningUtils::WarningHandlerGuard silence(&quiet);
  // Importing torch has already cached the stub, so ours takes its place in memory.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  static impl::DeviceGuardImplRegistrar guard(kCUDA, new Guard());
  SetAllocator(kCUDA, &device_memory);
  register_kernels();
}

void set_card_count(int count) { card_count = count; }
void open_card(int index, const char* uuid) {
  cards[index].uuid = uuid;
  owner_pid = getpid();
}
int exchange_card(int index) { return index < 0 ? current_card : std::exchange(current_card, index); }
void set_stream(int index, int64_t id) { current_streams[index] = id; }
void set_wait_mode(int mode) { wait_mode = mode; }
void set_listener(void (*function)(const char*, const char*)) { listener = function; }
void add_nondeterministic(const char* name) { nondeterministic.insert(name); }
void set_nccl(const char* group, bool is_nccl) {
  nccl_groups.erase(group);
  if (is_nccl) nccl_groups[group];
}

int64_t live_bytes(int index) { return cards[index].live; }
int64_t peak_bytes(int index) { return cards[index].peak; }
void reset_peak(int index) { cards[index].peak = cards[index].live.load(); }
void exchange_storages(StorageImpl* one, StorageImpl* other) {
  size_t bytes = one->nbytes();
  one->set_data_ptr_noswap(other->set_data_ptr(one->set_data_ptr(DataPtr(nullptr, one->device()))));
  one->set_nbytes(other->nbytes());
  other->set_nbytes(bytes);
}

void seed_card(int index, uint64_t seed) { generator(index).set_current_seed(seed); }
void swap_with_host_generator(int index) { swap_generators(index); }

Graph* begin_capture() {
  capturing = true;
  return captured = new Graph();
}
void end_capture() {
  capturing = false;
  std::exchange(captured, nullptr)->end_capture();
}
void destroy_graph(Graph* graph) { delete graph; }
// ctypes cannot pass on an exception, so its text is returned.
const char* replay(Graph* graph) {
  static std::string failure;
  try {
    graph->replay();
    return nullptr;
  } catch (const Error& error) {
    return (failure = error.msg()).c_str();
  }
}
}
