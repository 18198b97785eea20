// The order of work on streams. Every kernel runs at once, so a race is found from clocks and not from its effect.
#pragma once
#include <c10/core/Stream.h>
#include <c10/util/Exception.h>

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace emulated {
using namespace c10;

// For each stream, how many of its kernels are known to have finished.
using Clock = std::unordered_map<Stream, int64_t>;

// When each stream last read and wrote one allocation.
struct Uses {
  Clock reads, writes;
};

inline void learn(Clock& clock, const Clock& other) {
  for (auto& [stream, time] : other) clock[stream] = std::max(clock[stream], time);
}

inline std::string label(const Stream& stream) {
  return "stream " + std::to_string(stream.id()) + " of " + stream.device().str();
}

class Order {
 public:
  Clock now(const Stream& stream) {
    std::lock_guard held(lock_);
    learn(streams_[stream], host_);
    return streams_[stream];
  }

  void stream_waits(const Stream& stream, const Clock& event) {
    std::lock_guard held(lock_);
    learn(streams_[stream], event);
  }

  void host_waits(const Clock& event) {
    std::lock_guard held(lock_);
    learn(host_, event);
    std::erase_if(deliveries_, [&](Delivery& each) {
      bool arrived = each.time <= host_[each.stream];
      if (arrived) each.deliver();
      return arrived;
    });
  }

  void host_waits_for_device(DeviceIndex index) {
    std::lock_guard held(lock_);
    Clock all;
    for (auto& [stream, clock] : streams_) {
      if (stream.device_index() == index) learn(all, clock);
    }
    host_waits(all);
  }

  void launch(const Stream& stream, const std::string& kernel, const std::vector<Uses*>& reads,
              const std::vector<Uses*>& writes) {
    std::lock_guard held(lock_);
    Clock& clock = streams_[stream];
    int64_t time = ++clock[stream];
    auto check = [&](const Clock& earlier, const char* does, const char* did) {
      for (auto& [other, when] : earlier) {
        TORCH_CHECK(when <= clock[other] || when <= host_[other], "Stream fault: ", kernel, " on ", label(stream), does,
                    " a tensor that ", label(other), did, ", with no wait between them.");
      }
    };
    for (Uses* each : reads) check(each->writes, " reads", " wrote");
    for (Uses* each : writes) {
      check(each->writes, " writes", " wrote");
      check(each->reads, " writes", " read");
    }
    for (Uses* each : reads) each->reads[stream] = time;
    for (Uses* each : writes) {
      each->reads.clear();
      each->writes = {{stream, time}};
    }
  }

  // The caching allocator gives a freed block to its own stream's next request, unless record_stream was called.
  void free(const Stream& owner, int64_t bytes, Uses uses, const std::vector<Stream>& recorded) {
    std::lock_guard held(lock_);
    learn(uses.reads, uses.writes);
    uses.reads.erase(owner);
    for (auto& each : recorded) uses.reads.erase(each);
    if (!uses.reads.empty()) freed_[owner].emplace(bytes, uses.reads);
  }

  void allocate(const Stream& owner, int64_t bytes) {
    std::lock_guard held(lock_);
    auto& blocks = freed_[owner];
    auto block = blocks.find(bytes);
    if (block == blocks.end()) return;
    Clock users = std::move(block->second), known = now(owner);
    blocks.erase(block);
    for (auto& [other, when] : users) {
      TORCH_CHECK(when <= known[other], "Stream fault: ", label(owner), " reuses the memory of a tensor that ",
                  label(other), " may still be using. It needed record_stream.");
    }
  }

  // `deliver` is called once the host has waited for the stream's latest kernel.
  void on_arrival(const Stream& stream, std::function<void()> deliver) {
    std::lock_guard held(lock_);
    deliveries_.push_back({stream, streams_[stream][stream], std::move(deliver)});
  }

  // A later kernel of the stream sees its earlier copies, though the host has not waited.
  void deliver_to(const Stream& stream) {
    std::lock_guard held(lock_);
    for (auto& each : deliveries_) {
      if (each.time <= streams_[stream][each.stream]) each.deliver();
    }
  }

 private:
  struct Delivery {
    Stream stream;
    int64_t time;
    std::function<void()> deliver;
  };
  std::recursive_mutex lock_;
  Clock host_;
  std::unordered_map<Stream, Clock> streams_;
  std::unordered_map<Stream, std::multimap<int64_t, Clock>> freed_;
  std::vector<Delivery> deliveries_;
};

inline Order& order = *new Order();  // tensors are still freed after static objects have ended
}  // namespace emulated
