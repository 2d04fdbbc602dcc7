// A `libcuda.so`, compiled against NVIDIA's `cuda.h`, whose kernels run in the emulator. The
// environment says what it reports.
//
// It is as late and as strict as the documentation allows: a stream does nothing until it is waited
// for, and a graph's nodes run last first unless they depend on each other.

#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "machine.h"
#include "launch.h"

constexpr size_t CAPACITY = 1 << 30;
constexpr int MOST_SHARED_BYTES = 227 << 10;

struct CUctx_st {};

struct CUstream_st {
  std::deque<std::function<bool()>> waiting;
  size_t done = 0;
  // Behind a sum that never ends.
  bool is_stalled = false;
  bool was_asked = false;
};

struct CUevent_st {
  CUstream stream = nullptr;
  size_t after = 0;
};

struct CUfunc_st {
  decltype(Launch::kernel) kernel;
  unsigned most_shared_bytes = 48 << 10;
};

struct Kernel {
  CUDA_KERNEL_NODE_PARAMS params;
  std::vector<uint64_t> args;
};

struct CUgraphNode_st {
  size_t position;
  std::vector<CUgraphNode> dependencies;
  Kernel kernel;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  std::vector<Kernel> kernels;
  std::vector<size_t> order;
};

// Sizes by address.
typedef std::map<uintptr_t, size_t> Blocks;

static std::mutex mutex;
static CUctx_st primary;
static thread_local CUcontext current;
static Blocks on_device, pinned;
static size_t allocated;
static bool has_failed;
static int card_in_use;

#define ENTER                  \
  std::lock_guard lock(mutex); \
  if (current != &primary) return CUDA_ERROR_INVALID_CONTEXT;
#define REQUIRE(condition) \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE;

static int setting(const char* name, int otherwise) {
  const char* text = getenv(name);
  return text ? atoi(text) : otherwise;
}

// The block that holds a range, or one of no bytes.
static Buffer block_of(const Blocks& blocks, uintptr_t address, size_t bytes) {
  auto block = blocks.upper_bound(address);
  if (block-- == blocks.begin() || address - block->first + bytes > block->second) return {};
  return {block->first, block->second, true};
}

static CUresult run_until(CUstream stream, size_t done) {
  while (stream->is_stalled) pause();
  for (; stream->done < done; stream->done++, stream->waiting.pop_front()) {
    has_failed = has_failed || !stream->waiting.front()();
  }
  return has_failed ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

static CUresult queue_copy(void* to, const void* from, CUdeviceptr device, const void* host, size_t bytes, CUstream stream) {
  REQUIRE(block_of(pinned, uintptr_t(host), bytes).bytes);
  stream->waiting.push_back([=] { return block_of(on_device, device, bytes).bytes && memcpy(to, from, bytes); });
  return CUDA_SUCCESS;
}

// Takes a copy of the arguments.
static CUresult describe(Kernel& kernel, const CUDA_KERNEL_NODE_PARAMS& params) {
  REQUIRE(params.func && !params.extra && params.sharedMemBytes <= params.func->most_shared_bytes);
  REQUIRE(params.gridDimX && params.gridDimY - 1 < 65535 && params.gridDimZ - 1 < 65535);
  REQUIRE(params.blockDimX <= 1024 && params.blockDimY == 1 && params.blockDimZ == 1);
  auto args = static_cast<const uint64_t*>(params.kernelParams[0]);
  kernel = {params, {args, args + (params.func->kernel(nullptr) + 7) / 8}};
  return CUDA_SUCCESS;
}

static void queue_kernel(const Kernel& kernel, CUstream stream) {
  stream->waiting.push_back([kernel] {
    std::vector<Buffer> buffers;
    for (uint64_t word : kernel.args) {
      if (Buffer block = block_of(on_device, word, 1); block.bytes) buffers.push_back(block);
    }
    const auto& it = kernel.params;
    Launch launch = {it.func->kernel, kernel.args.data(), 8 * kernel.args.size(), buffers.data(), buffers.size(),
                     {it.gridDimX, it.gridDimY, it.gridDimZ}, it.blockDimX, it.sharedMemBytes};
    const char* failure = reinterpret_cast<decltype(&emulated_launch)>(dlsym(RTLD_DEFAULT, "emulated_launch"))(&launch);
    if (failure) fprintf(stderr, "mock driver: %s\n", failure);
    return !failure;
  });
}

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "a mock's error", CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = setting("MOCK_VERSION", 13000), CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return CUresult(setting("MOCK_INIT", 0)); }
CUresult cuDeviceGetCount(int* count) { return *count = setting("MOCK_COUNT", 1), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
// As a container is shown some of a machine's cards, from this one on.
static int card_of(CUdevice device) { return setting("MOCK_FIRST_CARD", 0) + device; }
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return *uuid = {{char(card_of(device))}}, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return snprintf(name, size, "Mock Card"), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (int card = setting("MOCK_CARD", 90); attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = card / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = card % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return *value = MOST_SHARED_BYTES, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (card_of(device) == setting("MOCK_BUSY_CARD", -1)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  card_in_use = card_of(device);
  return *context = &primary, CUresult(setting("MOCK_CONTEXT", 0));
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuStreamCreate(CUstream* stream, unsigned) { ENTER return *stream = new CUstream_st, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { ENTER return run_until(stream, stream->done + stream->waiting.size()); }

CUresult cuStreamQuery(CUstream stream) {
  ENTER
  if (stream->is_stalled) return CUresult(setting("MOCK_STALLED", CUDA_ERROR_NOT_READY));
  // No work has ended when it is first asked about.
  if ((stream->was_asked = !stream->was_asked)) return CUDA_ERROR_NOT_READY;
  return run_until(stream, stream->done + stream->waiting.size());
}

// For the mock of NCCL.
extern "C" int mock_stall(CUstream stream) { return stream->is_stalled = true, 0; }
extern "C" int mock_card_in_use(int* card) { return *card = card_in_use, 0; }

CUresult cuEventCreate(CUevent* event, unsigned) { ENTER return *event = new CUevent_st, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { ENTER return *event = {stream, stream->done + stream->waiting.size()}, CUDA_SUCCESS; }
CUresult cuEventSynchronize(CUevent event) { ENTER return event->stream ? run_until(event->stream, event->after) : CUDA_SUCCESS; }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  ENTER
  REQUIRE(!flags && event->stream);
  stream->is_stalled |= event->stream->is_stalled;
  stream->waiting.push_back([recorded = *event] { return !run_until(recorded.stream, recorded.after); });
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  ENTER
  stream->waiting.push_back([=] { return function(argument), true; });
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** buffer, size_t bytes, unsigned) {
  ENTER
  pinned[uintptr_t(*buffer = aligned_alloc(256, (bytes + 255) / 256 * 256))] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* buffer) {
  ENTER
  REQUIRE(pinned.erase(uintptr_t(buffer)));
  free(buffer);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER
  REQUIRE(bytes > 0);
  if (bytes > CAPACITY - allocated) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = uintptr_t(memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xFF, bytes));
  allocated += on_device[*address] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER
  REQUIRE(on_device.count(address));
  allocated -= on_device.extract(address).mapped();
  free(reinterpret_cast<void*>(address));
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER
  return queue_copy(reinterpret_cast<void*>(to), from, to, from, bytes, stream);
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER
  return queue_copy(to, reinterpret_cast<void*>(from), from, to, bytes, stream);
}

// The image is a shared library for the host, which ends with its table of sections.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER
  auto header = static_cast<const Elf64_Ehdr*>(image);
  ssize_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;
  char path[] = P_tmpdir "/mock-kernel-XXXXXX";
  int file = mkstemp(path);
  *module = write(file, image, bytes) == bytes ? static_cast<CUmodule>(dlopen(path, RTLD_NOW)) : nullptr;
  close(file);
  unlink(path);
  return *module ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER
  *function = new CUfunc_st{reinterpret_cast<decltype(Launch::kernel)>(dlsym(module, name))};
  return (*function)->kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= MOST_SHARED_BYTES);
  function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void** args, void** extra) {
  ENTER
  Kernel kernel;
  REQUIRE(!describe(kernel, {function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, args, extra}));
  queue_kernel(kernel, stream);
  return CUDA_SUCCESS;
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) { ENTER return *graph = new CUgraph_st, CUDA_SUCCESS; }
CUresult cuGraphDestroy(CUgraph graph) { ENTER return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec instance) { ENTER return delete instance, CUDA_SUCCESS; }

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* params) {
  ENTER
  *node = &graph->nodes.emplace_back(CUgraphNode_st{graph->nodes.size(), {dependencies, dependencies + count}, {}});
  return describe((*node)->kernel, *params);
}

CUresult cuGraphInstantiate(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  ENTER
  *instance = new CUgraphExec_st{std::vector<Kernel>(graph->nodes.size()), {}};
  std::function<void(CUgraphNode)> visit = [&](CUgraphNode node) {
    Kernel& kernel = (*instance)->kernels[node->position];
    if (kernel.params.func) return;
    kernel = node->kernel;
    for (CUgraphNode earlier : node->dependencies) visit(earlier);
    (*instance)->order.push_back(node->position);
  };
  for (size_t position = graph->nodes.size(); position-- > 0;) visit(&graph->nodes[position]);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* params) {
  ENTER
  return describe(instance->kernels.at(node->position), *params);
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  ENTER
  for (size_t position : instance->order) queue_kernel(instance->kernels[position], stream);
  return CUDA_SUCCESS;
}
