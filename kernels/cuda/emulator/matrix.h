
// The host's stand-in for `cu/matrix_hardware.cu`. The work is done in `matrix.cpp`.

#if __CUDA_ARCH__ >= 800

#define MMA(name, Sum)                                                               \
  extern "C" void emulated_##name(Sum* d, const unsigned* a, unsigned b0, unsigned b1); \
  inline void name(Sum (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { emulated_##name(d, a, b0, b1); }

MMA(mma_b1, unsigned)
MMA(mma_s8, unsigned)
MMA(mma_s8_u8, unsigned)
MMA(mma_u8_s8, unsigned)
MMA(mma_u8, unsigned)
MMA(mma_bf16, float)
MMA(mma_f16, float)
MMA(mma_tf32, float)

extern "C" {
void emulated_load_matrices(unsigned* d, const void* row, bool transposed);
void emulated_copy_async(void* to, const void* from, unsigned bytes, bool present);
void emulated_commit_copies();
void emulated_wait_for_copies(unsigned newest);
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&d)[4], const void* row) { emulated_load_matrices(d, row, TRANSPOSED); }

template <unsigned BYTES>
void copy_async(void* to, const void* from, bool present) { emulated_copy_async(to, from, BYTES, present); }

inline void commit_copies() { emulated_commit_copies(); }

template <unsigned NEWEST>
void wait_for_copies() { emulated_wait_for_copies(NEWEST); }

#endif
