// What a CPU-only build of torch leaves empty for CUDA: the device guard, the allocators and the hooks.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/Storage.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <random>

#include "streams.h"

namespace emulated {
constexpr int MOST_CARDS = 16;
enum WaitMode { ALLOW, WARN, REFUSE };  // as in torch.cuda.set_sync_debug_mode

struct Card {
  std::string uuid;
  std::atomic<int64_t> live = 0, peak = 0;
  at::Generator generator;
};

inline Card* cards = new Card[MOST_CARDS];
inline int card_count = 0, owner_pid = 0, wait_mode = ALLOW;
inline int64_t capacity = 0;
inline bool capturing = false, asserted = false;
inline void (*listener)(const char* kind, const char* what) = nullptr;
inline thread_local DeviceIndex current_card = 0;
inline thread_local StreamId current_streams[MOST_CARDS] = {};

inline void report(const char* kind, const std::string& what) {
  if (listener) listener(kind, what.c_str());
}

inline Device with_index(Device device) { return device.has_index() ? device : Device(kCUDA, current_card); }

inline Stream current_stream(Device device) {
  device = with_index(device);
  return Stream(Stream::UNSAFE, device, current_streams[device.index()]);
}

inline void use_card(int index) {
  TORCH_CHECK(!owner_pid || owner_pid == getpid(), "CUDA error: initialization error");
  TORCH_CHECK(index < card_count, "CUDA error: invalid device ordinal");
  if (asserted) {
    throw AcceleratorError({__func__, __FILE__, __LINE__}, 710, "CUDA error: device-side assert triggered");
  }
}

// The host stands still until the device has done what `what` needs.
inline void note_wait(const std::string& what) {
  use_card(current_card);
  TORCH_CHECK(!capturing, "CUDA error: operation not permitted when stream is capturing (", what, ")");
  report("wait", what);
  TORCH_CHECK(wait_mode != REFUSE, "called a synchronizing CUDA operation");
  if (wait_mode == WARN) TORCH_WARN("called a synchronizing CUDA operation");
}

// One allocation on a card. Its bytes are those of a host storage.
struct Block {
  Storage host;
  Stream stream;
  int64_t bytes;
  Uses uses;
  std::vector<Stream> recorded;

  static void release(void* pointer) {
    auto* block = static_cast<Block*>(pointer);
    cards[block->stream.device_index()].live -= block->bytes;
    order.free(block->stream, block->bytes, block->uses, block->recorded);
    delete block;
  }

  static Block* of(const DataPtr& data) { return data.cast_context<Block>(&release); }
};

inline void require_room(int index, int64_t bytes) {
  use_card(index);
  TORCH_CHECK_WITH(OutOfMemoryError, cards[index].live + bytes <= capacity, "CUDA out of memory. Tried to allocate ",
                   bytes, " bytes");
}

inline DataPtr as_allocation(const Storage& host, Device device) {
  int64_t bytes = host.nbytes();
  Card& card = cards[device.index()];
  require_room(device.index(), bytes);
  order.allocate(current_stream(device), bytes);
  card.peak = std::max<int64_t>(card.peak, card.live += bytes);
  return {host.mutable_data(), new Block{host, current_stream(device), bytes}, &Block::release, device};
}

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    require_room(current_card, bytes);
    return as_allocation(Storage(Storage::use_byte_size_t(), bytes, GetCPUAllocator()), Device(kCUDA, current_card));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

struct PinnedMemory final : Allocator {
  static inline std::mutex lock;
  static inline auto& sizes = *new std::map<const char*, size_t>();

  DataPtr allocate(size_t bytes) override {
    use_card(current_card);
    void* data = alloc_cpu(bytes);
    std::lock_guard held(lock);
    if (data) sizes[static_cast<char*>(data)] = bytes;
    return {data, data, &release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }

  static void release(void* data) {
    std::lock_guard held(lock);
    sizes.erase(static_cast<char*>(data));
    free_cpu(data);
  }

  static bool holds(const void* data) {
    std::lock_guard held(lock);
    auto after = sizes.upper_bound(static_cast<const char*>(data));
    return after != sizes.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }
};

inline DeviceMemory device_memory;
inline PinnedMemory pinned_memory;

inline at::Generator& generator(int index) {
  at::Generator& own = cards[index].generator;
  if (!own.defined()) own = at::detail::createCPUGenerator(std::random_device()());
  return own;
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return card_count; }
  Device getDevice() const override { return Device(kCUDA, current_card); }
  void uncheckedSetDevice(Device device) const noexcept override { current_card = with_index(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < card_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, with_index(device)); }
  Stream getNewStream(Device device, int) const override {
    static std::atomic<StreamId> count = 0;
    return Stream(Stream::UNSAFE, with_index(device), POOL + ++count);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    static std::atomic<StreamId> count = 0;
    return Stream(Stream::UNSAFE, with_index(device), 1 + count++ % POOL);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = current_stream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void recordDataPtrOnStream(const DataPtr& data, const Stream& stream) const override {
    if (Block* block = Block::of(data)) block->recorded.push_back(stream);
  }

  // An event is the clock of the stream that recorded it.
  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    delete static_cast<Clock*>(std::exchange(*event, new Clock(order.now(stream))));
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void block(void* event, const Stream& stream) const override {
    if (event) order.stream_waits(stream, *static_cast<Clock*>(event));
  }
  bool queryEvent(void* event) const override {
    if (event) order.host_waits(*static_cast<Clock*>(event));
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    order.host_waits(order.now(stream));
    return true;
  }
  void synchronizeEvent(void* event) const override {
    note_wait("event");
    queryEvent(event);
  }
  void synchronizeStream(const Stream& stream) const override {
    note_wait("stream");
    queryStream(stream);
  }
  void synchronizeDevice(const DeviceIndex index) const override {
    note_wait("device");
    order.host_waits_for_device(index);
  }

  static constexpr StreamId POOL = 32;
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return card_count; }
  bool hasCUDA() const override { return card_count; }
  bool hasPrimaryContext(DeviceIndex) const override { return owner_pid; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return generator(index < 0 ? current_card : index);
  }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  DeviceIndex deviceCount() const override { return card_count; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
};
}  // namespace emulated
