// Runs a grid on the host, one block at a time, with a fiber for each thread.
//
// Kernels are built with GCC's thread and undefined-behaviour instrumentation, whose hooks are
// defined here. So every access is checked: against the launch's buffers, for alignment, and for a race
// in shared or global memory.

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#ifndef __x86_64__
#error "the emulator's fibers are written for x86-64"
#endif

constexpr unsigned MAX_THREADS = 1024, WARP = 32, MAX_SHARED = 256 * 1024;
// Not a power of two, which would put every stack in the same cache sets.
constexpr unsigned STACK_BYTES = 64 * 1024 + 320;

enum class State { Ready, AtWarpExchange, AtWarpBarrier, AtBlockBarrier, Done };

struct Fiber {
  void* stack_pointer;
  State state;
  unsigned exchanges;
};

// Who last touched a byte of shared memory, and between which barriers.
struct Access {
  uint64_t block_epoch, warp_epoch;
  unsigned thread;
  bool several_lanes, several_warps;
};

// Who has touched a byte of global memory in this launch: nobody, one thread, or several that only read.
struct Owner {
  uint32_t thread : 31, has_written : 1;
};

constexpr uint32_t NOBODY = 0, READERS = 1, FIRST_THREAD = 2;

// A buffer that the launch may write.
struct Watched {
  const void* start;
  std::vector<Owner> owners;
};

Registers emulated_registers;
alignas(128) unsigned char emulated_shared[MAX_SHARED];

static Launch launch;
static Fiber fibers[MAX_THREADS];
static void* scheduler;
static uint64_t blocks_started, block_epoch, warp_epochs[MAX_THREADS / WARP];
static Access last_write[MAX_SHARED], last_read[MAX_SHARED];
// The bytes of shared memory that an asynchronous copy may still write.
static bool in_flight[MAX_SHARED];
static std::vector<Watched> watched;
static uint64_t first_block;
static char failure[256];
static struct {
  alignas(64) unsigned char stacks[MAX_THREADS][STACK_BYTES];
  // Two for each warp: a lane may start an exchange while others still read the last one.
  alignas(64) unsigned char exchanges[MAX_THREADS / WARP][2][WARP * EXCHANGE_BYTES];
} locals;

extern "C" void switch_fiber(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden switch_fiber
  .globl switch_fiber
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

static unsigned thread() { return emulated_registers.thread.x; }

static void yield(State state) {
  fibers[thread()].state = state;
  switch_fiber(&fibers[thread()].stack_pointer, scheduler);
}

static void note_failure(const char* message) {
  Index block = emulated_registers.block;
  snprintf(failure, sizeof failure, "block (%u, %u, %u), thread %u: %s", block.x, block.y, block.z, thread(), message);
}

void emulated_fail(const char* message) {
  note_failure(message);
  yield(State::Done);
  __builtin_unreachable();
}

void emulated_sync_block() { yield(State::AtBlockBarrier); }
void emulated_sync_warp() { yield(State::AtWarpBarrier); }

const void* emulated_exchange(const void* own, unsigned bytes) {
  unsigned char* all = locals.exchanges[thread() / WARP][fibers[thread()].exchanges++ % 2];
  memcpy(all + thread() % WARP * bytes, own, bytes);
  yield(State::AtWarpExchange);
  return all;
}

static void start_thread() {
  launch.kernel(launch.args);
  yield(State::Done);
}

// Until all its lanes have ended or wait for the block.
static bool run_warp(unsigned warp) {
  for (;;) {
    Fiber* lanes = fibers + warp * WARP;
    for (unsigned lane = 0; lane < WARP; lane++) {
      emulated_registers.thread.x = warp * WARP + lane;
      switch_fiber(&scheduler, lanes[lane].stack_pointer);
      if (*failure) return false;
      if (lanes[lane].state != lanes[0].state) {
        note_failure("the lanes of a warp did not all reach a barrier or warp-wide instruction");
        return false;
      }
    }
    if (lanes[0].state == State::Done || lanes[0].state == State::AtBlockBarrier) return true;
    if (lanes[0].state == State::AtWarpBarrier) warp_epochs[warp]++;
  }
}

static bool run_block() {
  blocks_started++;
  memset(in_flight, false, launch.shared_bytes);
  memset(emulated_shared, 0xFF, launch.shared_bytes);
  for (unsigned thread = 0; thread < launch.threads; thread++) {
    // Six saved registers, where to go on, and a return address that is never used.
    void** top = reinterpret_cast<void**>(locals.stacks[thread] + STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(start_thread);
    fibers[thread] = {top - 8, State::Ready, 0};
  }
  do {
    block_epoch++;
    for (unsigned warp = 0; warp < launch.threads / WARP; warp++) {
      if (!run_warp(warp)) return false;
      if (fibers[warp * WARP].state != fibers[0].state) {
        note_failure("the warps of a block did not all reach a barrier");
        return false;
      }
    }
  } while (fibers[0].state != State::Done);
  return true;
}

// Blocks run last first, since no kernel may count on an order.
extern "C" const char* emulated_launch(const Launch* given) {
  launch = *given;
  *failure = 0;
  if ((launch.kernel(nullptr) + 7) / 8 * 8 != launch.args_bytes) return "the arguments do not fit the kernel's Args";
  emulated_registers = {{0, 0, 0}, {}, {launch.threads, 1, 1}, launch.grid};
  first_block = blocks_started + 1;
  watched.clear();
  for (const Buffer* buffer = launch.buffers; buffer < launch.buffers + launch.buffer_count; buffer++) {
    if (buffer->writable) watched.push_back({reinterpret_cast<void*>(buffer->address), std::vector<Owner>(buffer->bytes)});
  }
  for (unsigned z = launch.grid.z; z-- > 0;) {
    for (unsigned y = launch.grid.y; y-- > 0;) {
      for (unsigned x = launch.grid.x; x-- > 0;) {
        emulated_registers.block = {x, y, z};
        if (!run_block()) return failure;
      }
    }
  }
  return nullptr;
}

static bool is_unordered(const Access& earlier) {
  if (earlier.block_epoch != block_epoch) return false;
  if (earlier.several_warps || earlier.thread / WARP != thread() / WARP) return true;
  return earlier.warp_epoch == warp_epochs[thread() / WARP] && (earlier.several_lanes || earlier.thread != thread());
}

static void check_shared(size_t offset, size_t bytes, bool write) {
  for (size_t byte = offset; byte < offset + bytes; byte++) {
    if (in_flight[byte]) emulated_fail("a copy to shared memory has not been waited for");
    Access& read = last_read[byte];
    if (is_unordered(last_write[byte]) || (write && is_unordered(read))) {
      emulated_fail("a race in shared memory: a barrier is missing");
    }
    Access now = {block_epoch, warp_epochs[thread() / WARP], thread(), false, false};
    if (!write && is_unordered(read)) {
      now.several_lanes = true;
      now.several_warps = read.several_warps || read.thread / WARP != thread() / WARP;
    }
    (write ? last_write[byte] : read) = now;
  }
}

// Nothing orders the blocks of a grid, and no kernel passes values among its threads through global memory.
static void check_global(Owner* owners, size_t bytes, bool write) {
  uint32_t own = FIRST_THREAD + (blocks_started - first_block) * launch.threads + thread();
  for (Owner* owner = owners; owner < owners + bytes; owner++) {
    if (owner->thread == NOBODY || owner->thread == own) {
      *owner = {own, owner->has_written || write};
    } else if (write || owner->has_written) {
      emulated_fail("a race in global memory: one thread writes what another touches");
    } else {
      owner->thread = READERS;
    }
  }
}

static inline void check(const void* pointer, size_t bytes, bool write) {
  auto lies_in = [&](const void* start, size_t length) {
    size_t offset = uintptr_t(pointer) - uintptr_t(start);
    return offset < length && bytes <= length - offset;
  };
  if (lies_in(&locals, sizeof locals)) return;
  if (!write && (lies_in(launch.args, launch.args_bytes) || lies_in(&emulated_registers, sizeof(Registers)))) return;
  if (lies_in(emulated_shared, launch.shared_bytes)) {
    return check_shared(uintptr_t(pointer) - uintptr_t(emulated_shared), bytes, write);
  }
  // These come first, so that a result that lies over an operand shows too.
  for (auto& [start, owners] : watched) {
    if (lies_in(start, owners.size())) return check_global(&owners[uintptr_t(pointer) - uintptr_t(start)], bytes, write);
  }
  for (const Buffer* buffer = launch.buffers; buffer < launch.buffers + launch.buffer_count; buffer++) {
    if (!write && lies_in(reinterpret_cast<void*>(buffer->address), buffer->bytes)) return;
  }
  emulated_fail(write ? "a write out of bounds" : "a read out of bounds");
}

#define HOOKS(bytes)                                                    \
  void __tsan_read##bytes(void* at) { check(at, bytes, false); }        \
  void __tsan_write##bytes(void* at) { check(at, bytes, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { check(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { check(at, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { emulated_fail("a misaligned access"); }
void __ubsan_handle_shift_out_of_bounds_abort(void*, void*, void*) { emulated_fail("a shift by the width of its type or more"); }
void __ubsan_handle_out_of_bounds_abort(void*, void*) { emulated_fail("an index outside its array"); }
}
