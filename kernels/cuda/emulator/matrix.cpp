
// `mma.sync`, `ldmatrix` and `cp.async`. This text follows `runtime.cpp`.

// A lane's share of both factors. Lane `4 g + t` has words `t` and `t + 4` of rows `g` and `g + 8`
// of `a`, and of column `g` of `b`. Its sums lie in those rows, and in columns `2 t` and `2 t + 1`.
template <class Element, unsigned PER_WORD>
struct Fragments {
  Element a[4][PER_WORD], b[2][PER_WORD];
};

// How many `mma.sync` the launches of this thread of the host have run.
static thread_local uint64_t matrix_instructions;

// Calls `term(i, x, y)` with each pair of elements that meet in the lane's sum `i`.
template <class Element, unsigned PER_WORD, class Decode, class Term>
static void for_each_term(const unsigned* a, unsigned b0, unsigned b1, Decode decode, Term term) {
  if (thread() % WARP == 0) matrix_instructions++;
  Fragments<Element, PER_WORD> own;
  for (unsigned part = 0; part < PER_WORD; part++) {
    unsigned shift = part * 32 / PER_WORD;
    for (unsigned word = 0; word < 4; word++) own.a[word][part] = decode(a[word] >> shift);
    own.b[0][part] = decode(b0 >> shift);
    own.b[1][part] = decode(b1 >> shift);
  }
  auto lanes = static_cast<const decltype(own)*>(emulated_exchange(&own, sizeof own));
  unsigned g = thread() % WARP / 4, t = thread() % 4;
  for (unsigned word = 0; word < 8; word++) {
    for (unsigned part = 0; part < PER_WORD; part++) {
#pragma GCC unroll 4
      for (unsigned i = 0; i < 4; i++) {
        term(i, lanes[4 * g + word % 4].a[word / 4 * 2 + i / 2][part],
             lanes[4 * (2 * t + i % 2) + word % 4].b[word / 4][part]);
      }
    }
  }
}

// Products are exact. NVIDIA leaves the rounding of their sum open, and cards are known to
// truncate, so this does too: a kernel that counts on rounding to nearest shows a bias.
template <unsigned PER_WORD, class Decode>
static void multiply_floats(float* d, const unsigned* a, unsigned b0, unsigned b1, Decode decode) {
  double sums[4] = {d[0], d[1], d[2], d[3]};
  for_each_term<float, PER_WORD>(a, b0, b1, decode, [&](unsigned i, double x, double y) { sums[i] += x * y; });
  for (unsigned i = 0; i < 4; i++) {
    d[i] = __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, sums[i]) >> 29 << 29);
  }
}

// Signed and unsigned bytes lie alike in the fragments. Without `.satfinite`, sums wrap.
template <class A, class B>
static void multiply_bytes(unsigned* d, const unsigned* a, unsigned b0, unsigned b1) {
  for_each_term<uint8_t, 4>(a, b0, b1, [](unsigned bits) { return uint8_t(bits); },
                            [&](unsigned i, uint8_t x, uint8_t y) { d[i] += A(x) * B(y); });
}

static void check_shared_address(const void* pointer, unsigned bytes, bool write) {
  if (uintptr_t(pointer) - uintptr_t(emulated_shared) >= MAX_SHARED) emulated_fail("an address is not in shared memory");
  if (uintptr_t(pointer) % bytes != 0) emulated_fail("a misaligned access");
  check(pointer, bytes, write);
}

// A copy may land at any time until its thread waits for it. So it counts as a write at both ends,
// and nothing may touch its target in between.
struct Copy {
  void* to;
  unsigned bytes, group;
  unsigned char data[16];
};

constexpr unsigned MAX_COPIES = 256;

static struct Copies {
  uint64_t block;
  unsigned started, finished, groups;
  Copy ring[MAX_COPIES];
} copies[MAX_THREADS];

static Copies& own_copies() {
  Copies& own = copies[thread()];
  if (own.block != blocks_started) own.started = own.finished = own.groups = 0;
  own.block = blocks_started;
  return own;
}

extern "C" {

uint64_t emulated_matrix_instructions() { return matrix_instructions; }

void emulated_mma_b1(unsigned* d, const unsigned* a, unsigned b0, unsigned b1) {
  for_each_term<unsigned, 1>(a, b0, b1, [](unsigned bits) { return bits; },
                             [&](unsigned i, unsigned x, unsigned y) { d[i] += __builtin_popcount(x & y); });
}

void emulated_mma_s8(unsigned* d, const unsigned* a, unsigned b0, unsigned b1) { multiply_bytes<int8_t, int8_t>(d, a, b0, b1); }
void emulated_mma_s8_u8(unsigned* d, const unsigned* a, unsigned b0, unsigned b1) { multiply_bytes<int8_t, uint8_t>(d, a, b0, b1); }
void emulated_mma_u8_s8(unsigned* d, const unsigned* a, unsigned b0, unsigned b1) { multiply_bytes<uint8_t, int8_t>(d, a, b0, b1); }
void emulated_mma_u8(unsigned* d, const unsigned* a, unsigned b0, unsigned b1) { multiply_bytes<uint8_t, uint8_t>(d, a, b0, b1); }

void emulated_mma_bf16(float* d, const unsigned* a, unsigned b0, unsigned b1) {
  multiply_floats<2>(d, a, b0, b1, [](unsigned bits) { return __builtin_bit_cast(float, bits << 16); });
}

void emulated_mma_f16(float* d, const unsigned* a, unsigned b0, unsigned b1) {
  multiply_floats<2>(d, a, b0, b1, [](unsigned bits) { return float(__builtin_bit_cast(_Float16, uint16_t(bits))); });
}

void emulated_mma_tf32(float* d, const unsigned* a, unsigned b0, unsigned b1) {
  multiply_floats<1>(d, a, b0, b1, [](unsigned bits) { return __builtin_bit_cast(float, bits >> 13 << 13); });
}

void emulated_load_matrices(unsigned* d, const void* row, bool transposed) {
  check_shared_address(row, 16, false);
  auto rows = static_cast<const uint16_t(*)[8]>(emulated_exchange(row, 16));
  unsigned g = thread() % WARP / 4, t = thread() % 4;
  for (unsigned matrix = 0; matrix < 4; matrix++) {
    auto at = [&](unsigned i) { return unsigned(transposed ? rows[8 * matrix + i][g] : rows[8 * matrix + g][i]); };
    d[matrix] = at(2 * t) | at(2 * t + 1) << 16;
  }
}

void emulated_copy_async(void* to, const void* from, unsigned bytes, bool present) {
  Copies& own = own_copies();
  if (own.started - own.finished == MAX_COPIES) emulated_fail("too many copies are in flight");
  check_shared_address(to, bytes, true);
  if (uintptr_t(from) % bytes != 0) emulated_fail("a misaligned access");
  // Even a copy of nothing is held to an address that it could have read.
  check(from, bytes, false);
  Copy& copy = own.ring[own.started++ % MAX_COPIES] = {to, bytes, own.groups, {}};
  if (present) memcpy(copy.data, from, bytes);
  memset(in_flight + (uintptr_t(to) - uintptr_t(emulated_shared)), true, bytes);
}

void emulated_commit_copies() { own_copies().groups++; }

void emulated_wait_for_copies(unsigned newest) {
  for (Copies& own = own_copies(); own.finished < own.started; own.finished++) {
    const Copy& copy = own.ring[own.finished % MAX_COPIES];
    if (copy.group + newest >= own.groups) return;
    memset(in_flight + (uintptr_t(copy.to) - uintptr_t(emulated_shared)), false, copy.bytes);
    check(copy.to, copy.bytes, true);
    memcpy(copy.to, copy.data, copy.bytes);
  }
}

}
