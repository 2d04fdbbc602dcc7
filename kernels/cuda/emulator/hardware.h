// The host's stand-in for `cu/hardware.cu`, and for the parts of CUDA C++ that kernels use.

#define DEVICE inline
#define OUTLINED

#define ENTRY(name, threads)                                                                     \
  extern "C" __attribute__((visibility("default"))) unsigned long name(const Kernel::Args* args) { \
    if (args) Kernel::run(*args);                                                                \
    return sizeof(Kernel::Args);                                                                 \
  }

#define threadIdx (emulated_registers.thread)
#define blockIdx (emulated_registers.block)
#define blockDim (emulated_registers.block_size)
#define gridDim (emulated_registers.grid_size)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

extern "C" {
float fabsf(float), sqrtf(float), floorf(float), rintf(float), fmaf(float, float, float);
double fabs(double), sqrt(double), floor(double), rint(double), fma(double, double, double), copysign(double, double);
float fmodf(float, float);
double fmod(double, double);
}

template <class T>
T* shared() { return reinterpret_cast<T*>(emulated_shared); }

inline void __syncthreads() { emulated_sync_block(); }
inline void __syncwarp() { emulated_sync_warp(); }

// Every lane's `own`, by lane. Warp-wide instructions are built on it.
template <class T>
const T* warp_values(const T& own) {
  static_assert(sizeof(T) <= EXCHANGE_BYTES);
  return static_cast<const T*>(emulated_exchange(&own, sizeof(T)));
}

inline unsigned lane_of_whole_warp(unsigned mask) {
  if (mask != 0xFFFFFFFFu) emulated_fail("only whole warps are emulated");
  return threadIdx.x % 32;
}

template <class T>
T __shfl_sync(unsigned mask, T own, int lane) {
  lane_of_whole_warp(mask);
  return warp_values(own)[lane & 31];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T own, int flipped) { return warp_values(own)[(lane_of_whole_warp(mask) ^ flipped) & 31]; }

inline unsigned __ballot_sync(unsigned mask, int vote) {
  lane_of_whole_warp(mask);
  const int* votes = warp_values(vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; lane++) ballot |= unsigned(votes[lane] != 0) << lane;
  return ballot;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned long bytes = (unsigned long)high << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; i++) picked |= (bytes >> 8 * (picks >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}

template <bool A_SIGNED, bool B_SIGNED>
void dp4a(unsigned& sum, unsigned a, unsigned b) {
  auto extend = [](bool is_signed, unsigned char byte) { return is_signed ? int((signed char)byte) : int(byte); };
  for (int i = 0; i < 4; i++) sum += extend(A_SIGNED, a >> 8 * i) * extend(B_SIGNED, b >> 8 * i);
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long)a * b >> 32; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

inline float widen_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short narrow_f16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
