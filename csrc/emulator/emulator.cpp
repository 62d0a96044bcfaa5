#include "emulator/emulator.h"

#include <cstring>
#include <vector>

#include "emulator/fiber.h"

namespace megafp4::emulator {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 * 1024;
constexpr int kPoison = 0xff;

enum class State { kAtWarpSync, kAtBlockSync, kDone, kFailed };

struct Copy {
  void* target;
  const void* source;
  int size;
  int bytes;
  int commits_since = 0;
};

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  State state = State::kDone;
  int barrier_line = 0;
  std::vector<Copy> copies;
};

struct Machine {
  Fiber scheduler;
  std::vector<std::unique_ptr<Thread>> threads;
  const std::function<void()>* kernel = nullptr;
  const char* error = nullptr;
  std::unique_ptr<char[]> shared;
  size_t shared_bytes = 0;
  // Warps run one at a time, so they share these. Two let a lane write ahead while others still read.
  alignas(64) char mailboxes[2][kMailboxBytes];
  int mailbox = 0;
} machine;

Thread& current() { return *machine.threads[threadIdx.x]; }

void yield(State state) {
  current().state = state;
  current().fiber.switch_to(machine.scheduler);
}

void thread_main() {
  Fiber::arrived();
  for (;;) {
    (*machine.kernel)();
    require(current().copies.empty(), "a thread ended without waiting for its asynchronous copies");
    yield(State::kDone);
  }
}

unsigned in_order(unsigned index, unsigned count) { return settings().reversed ? count - 1 - index : index; }

// Runs a warp until it reaches a block barrier or ends.
void run_warp(unsigned first) {
  for (unsigned waiting = kWarp; waiting == kWarp; machine.mailbox ^= 1) {
    waiting = 0;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      threadIdx.x = first + in_order(lane, kWarp);
      machine.scheduler.switch_to(current().fiber);
      if (machine.error) return;
      waiting += current().state == State::kAtWarpSync;
    }
    if (waiting % kWarp) machine.error = "only some lanes of a warp reached a warp-wide operation";
  }
}

void run_block() {
  machine.shared.reset();
  const unsigned warps = blockDim.x / kWarp;
  do {
    for (unsigned warp = 0; warp < warps && !machine.error; ++warp) run_warp(in_order(warp, warps) * kWarp);
    const Thread& first = *machine.threads[0];
    for (unsigned index = 0; index < blockDim.x && !machine.error; ++index) {
      const Thread& thread = *machine.threads[index];
      if (thread.state != first.state || (first.state != State::kDone && thread.barrier_line != first.barrier_line)) {
        machine.error = "only some threads of a block reached a __syncthreads";
      }
    }
  } while (!machine.error && machine.threads[0]->state != State::kDone);
}

}  // namespace

const char* run(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (blocks == 0 || threads == 0 || threads > kMaxThreads || threads % kWarp) return "invalid configuration argument";
  while (machine.threads.size() < threads) machine.threads.push_back(std::make_unique<Thread>());
  machine.kernel = &kernel;
  machine.error = nullptr;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (unsigned block = 0; block < blocks && !machine.error; ++block) {
    blockIdx.x = in_order(block, blocks);
    run_block();
  }
  // After a failure, fibers stand in the middle of the kernel.
  if (machine.error) machine.threads.clear();
  return machine.error;
}

void fail(const char* message) {
  machine.error = message;
  yield(State::kFailed);
}

void sync_block(int source_line) {
  current().barrier_line = source_line;
  yield(State::kAtBlockSync);
}

void sync_warp() { yield(State::kAtWarpSync); }

void* warp_mailbox() { return machine.mailboxes[machine.mailbox]; }

void* shared_memory(size_t bytes) {
  require(bytes <= kMaxSharedBytes, "more than 48 KiB of static shared memory");
  if (!machine.shared) {
    machine.shared.reset(new char[bytes]);
    machine.shared_bytes = bytes;
    memset(machine.shared.get(), kPoison, bytes);
  }
  require(bytes == machine.shared_bytes, "a kernel may have one shared_memory type");
  return machine.shared.get();
}

bool is_shared(const void* address, size_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(address),
                  base = reinterpret_cast<uintptr_t>(machine.shared.get());
  return start >= base && start + bytes <= base + machine.shared_bytes;
}

void start_copy(void* shared, const void* global, int size, int bytes) {
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(global);
  require(addresses % size == 0, "misaligned address in cp.async");
  require(is_shared(shared, size), "cp.async outside shared memory");
  require(bytes >= 0 && bytes <= size, "cp.async reads more than it writes");
  memset(shared, kPoison, size);
  current().copies.push_back({shared, global, size, bytes});
}

void commit_copies() {
  for (Copy& copy : current().copies) ++copy.commits_since;
}

void finish_older_copies(int pending_batches) {
  std::vector<Copy>& copies = current().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->commits_since > pending_batches; ++copy) {
    memset(copy->target, 0, copy->size);
    if (copy->bytes) memcpy(copy->target, copy->source, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

void finish_copies() {
  commit_copies();
  finish_older_copies(0);
}

}  // namespace megafp4::emulator
