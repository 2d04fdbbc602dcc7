// All that only a GPU can do. The emulator puts `emulator/hardware.h` in this file's place, and
// compiles the other files as they are.

#define DEVICE __device__ __forceinline__
#define OUTLINED __device__ __noinline__

// A kernel may say how many BLOCKS must fit a multiprocessor. Otherwise the assembler decides, and
// will spill a few registers to fit one more.
template <class Kernel, class = void>
constexpr unsigned LEAST_BLOCKS = 0;
template <class Kernel>
constexpr unsigned LEAST_BLOCKS<Kernel, decltype(void(Kernel::BLOCKS))> = Kernel::BLOCKS;

// `__grid_constant__` lets the arguments be indexed and passed by reference without a copy.
#define ENTRY(name, threads)                                                  \
  extern "C" __global__ void __launch_bounds__(threads, LEAST_BLOCKS<Kernel>) \
      name(const __grid_constant__ Kernel::Args args) {                       \
    Kernel::run(args);                                                        \
  }

extern __shared__ __align__(128) unsigned char shared_bytes[];

// The block's shared memory. Its size is part of the launch.
template <class T>
DEVICE T* shared() {
  return reinterpret_cast<T*>(shared_bytes);
}

// Adds to `sum` the products of four pairs of bytes.
template <bool A_SIGNED, bool B_SIGNED>
DEVICE void dp4a(unsigned& sum, unsigned a, unsigned b) {
#define DP4A(types) asm("dp4a." types " %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b))
  if constexpr (A_SIGNED && B_SIGNED) DP4A("s32.s32");
  else if constexpr (A_SIGNED) DP4A("s32.u32");
  else if constexpr (B_SIGNED) DP4A("u32.s32");
  else DP4A("u32.u32");
}

DEVICE float widen_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE unsigned short narrow_f16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#if __CUDA_ARCH__ >= 800
DEVICE unsigned short narrow_bf16(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#define HAS_NARROW_BF16
#endif
