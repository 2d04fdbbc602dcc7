
// Tensor cores and asynchronous copies. The emulator's stand-in is `emulator/matrix.h`.

#if __CUDA_ARCH__ >= 800

// d += a b, where the warp holds 16 rows of `a` and 8 columns of `b`, each 32 bytes deep.
#define MMA(name, Sum, constraint, instruction)                                                  \
  DEVICE void name(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {              \
    asm volatile("mma.sync.aligned." instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                 : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                \
  }

MMA(mma_b1, unsigned, "+r", "m16n8k256.row.col.s32.b1.b1.s32.and.popc")
MMA(mma_s8, unsigned, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
MMA(mma_s8_u8, unsigned, "+r", "m16n8k32.row.col.s32.s8.u8.s32")
MMA(mma_u8_s8, unsigned, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
MMA(mma_u8, unsigned, "+r", "m16n8k32.row.col.s32.u8.u8.s32")
MMA(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_tf32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")

DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Four matrices of 8 by 8 halves. Each lane names one row of 16 bytes, in shared memory.
template <bool TRANSPOSED>
DEVICE void load_matrices(unsigned (&d)[4], const void* row) {
#define LDMATRIX(suffix)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3}, [%4];"  \
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(shared_address(row)) : "memory")
  if constexpr (TRANSPOSED) LDMATRIX(".trans");
  else LDMATRIX("");
}

// Starts a copy from global to shared memory. Unless `present`, it reads nothing and writes zeros.
template <unsigned BYTES>
DEVICE void copy_async(void* to, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(present ? BYTES : 0)
               : "memory");
}

// Makes a group, perhaps an empty one, of the thread's copies since the last.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the thread's newest groups.
template <unsigned NEWEST>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(NEWEST) : "memory"); }

#endif
