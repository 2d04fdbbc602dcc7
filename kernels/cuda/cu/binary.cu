// Bits times bits, as an implicit GEMM. With `a` and `w` the bits of n pairs of signs,
//
//     sum = 4 popc(a & w) - 2 popc(a) + (n - 2 popc(w)).
//
// Padding is read as clear bits, so it only shows in the last term, which is looked up.

constexpr u32 LINE_WORDS = 4 * LINE_CHUNKS;

// From sm_100 on, tensor cores have no 1-bit product, and bytes stand in. Bit `i` of an input's byte is
// worth 2^i. The weights' bytes are mirrored, so its partner is worth 2^(7 - i), and each pair counts 2^7.
constexpr bool ON_BYTES = __CUDA_ARCH__ >= 1000;

// Along one axis, the windows from `first` to `first + merged` have the same taps in the padding,
// and so are one kind. Every other window is a kind of its own.
template <bool FIXED>
struct Border {
  u32 first, merged;
  DivisorOf<FIXED> kinds;

  DEVICE u32 kind(u32 at) const { return at <= first ? at : at - least(at - first, merged); }
  DEVICE u32 example(u32 kind) const { return kind <= first ? kind : kind + merged; }
};

template <bool FIXED>
struct BinarySizes {
  WindowOf<FIXED> window;
  Border<FIXED> borders[3];
  // Those of one group. Its columns are rounded up to whole tiles.
  u32 channels, columns;
  DivisorOf<FIXED> words, padded_columns, groups;
  // The padding's value, in two's complement.
  u32 fill;

  DEVICE u32 depth_words() const { return window.taps * words.value; }
  DEVICE u32 stages() const { return (depth_words() + LINE_WORDS - 1) / LINE_WORDS; }
  DEVICE u32 all_columns() const { return groups.value * padded_columns.value; }

  // Where a word of a column lies in the packed weights: a tile of all columns for each stage.
  DEVICE u32 weight_at(u32 column, u32 word) const {
    return 4 * chunk_at(word / LINE_WORDS * all_columns() + line_of(column), word / 4 % LINE_CHUNKS) + word % 4;
  }

  DEVICE u32 kind(u32 row) const {
    Position output = window.output_position(row);
    u32 kind = 0;
#pragma unroll
    for (int i = 0; i < 3; i++) {
      if (borders[i].kinds.value > 1) kind = kind * borders[i].kinds.value + borders[i].kind(output.at[i]);
    }
    return kind;
  }
};

// The bits of the weights lie along their columns, and are needed along their depth. A warp
// transposes 32 by 32 bits.
struct PackWeights {
  struct Args {
    const u32* weights;
    u32* packed;
    BinarySizes<false> sizes;
  };

  static DEVICE void run(const Args& args) {
    const auto& sizes = args.sizes;
    u32 words = sizes.stages() * LINE_WORDS, word = thread_in_grid() / 32 % words;
    u32 first = thread_in_grid() / 32 / words * 32;
    if (first >= sizes.all_columns()) return;
    u32 group = first, column = sizes.padded_columns.split(group);
    u32 tap = word, channel = sizes.words.split(tap) * 32 + (ON_BYTES ? lane() ^ 7 : lane()), bits = 0;
    if (tap < sizes.window.taps && channel < sizes.channels && column < sizes.columns) {
      u32 row_words = packed_row_bytes(sizes.groups.value * sizes.columns) / 4;
      bits = args.weights[(tap * sizes.channels + channel) * row_words + (group * sizes.columns + column) / 32];
    }
#pragma unroll
    for (u32 span = 16, low = 0xFFFF; span > 0; span /= 2, low ^= low << span) {
      u32 other = __shfl_xor_sync(ALL_LANES, bits, span);
      bits = lane() & span ? (bits & ~low) | (other >> span & low) : (bits & low) | (other & low) << span;
    }
    args.packed[sizes.weight_at(first + lane(), word)] = bits;
  }
};

// A warp finds the last term for one column and one kind of window, less twice the depth.
struct ColumnTerms {
  struct Args {
    const u32* packed;
    float* terms;
    BinarySizes<false> sizes;
  };

  static DEVICE void run(const Args& args) {
    const auto& sizes = args.sizes;
    u32 index = thread_in_grid() / 32, column = index % sizes.all_columns(), kind = index / sizes.all_columns();
    Position output = {};
#pragma unroll
    for (int i = 2; i >= 0; i--) output.at[i] = sizes.borders[i].example(sizes.borders[i].kinds.split(kind));
    if (kind > 0) return;
    int sum = 0;
#pragma unroll 2
    for (u32 word = lane(); word < sizes.depth_words(); word += 32) {
      u32 tap = word;
      int signs = least(32, sizes.channels - 32 * sizes.words.split(tap));
      bool inside = sizes.window.source_cell(output, sizes.window.tap_position(tap)).inside;
      sum += (inside ? 1 : int(sizes.fill)) * (signs - 2 * __popc(args.packed[sizes.weight_at(column, word)]));
    }
#pragma unroll
    for (u32 span = 16; span > 0; span /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, span);
    if (lane() == 0) args.terms[index] = float(sum - int(64 * sizes.depth_words()));
  }
};

#if __CUDA_ARCH__ < 800
template <u32 BYTES>
DEVICE void copy_async(void* to, const void* from, bool present) {
  struct alignas(BYTES) Words { u32 at[BYTES / 4]; } words = {};
  if (present) words = *static_cast<const Words*>(from);
  *static_cast<Words*>(to) = words;
}
DEVICE void commit_copies() {}
template <u32 NEWEST>
DEVICE void wait_for_copies() {}
#endif

// A warp's counts of set bits, for 16 DOWN rows and 8 ACROSS columns, laid out as `mma.sync` has them.
template <u32 DOWN, u32 ACROSS>
struct Counts {
  // Counting from the bits of the float 2^23 saves a conversion for each sum.
  static constexpr u32 ZERO = 0x4B000000;

  u32 both[DOWN][ACROSS][4], input[DOWN][4];

  DEVICE Counts() {
#pragma unroll
    for (u32 i = 0; i < DOWN * 4; i++) {
      input[i / 4][i % 4] = 0;
#pragma unroll
      for (u32 j = 0; j < ACROSS; j++) both[i / 4][j][i % 4] = ON_BYTES ? 0 : ZERO;
    }
  }

  // Takes in one half of each line.
#if __CUDA_ARCH__ >= 1000
  DEVICE void add(const uint4* rows, const uint4* columns, u32 half) {
    u32 a[DOWN][4], b[ACROSS / 2][4];
#pragma unroll
    for (u32 i = 0; i < DOWN; i++) {
      load_fragment<Side::Left, true>(a[i], rows, 16 * i, half);
      input[i][0] += __popc(a[i][0]) + __popc(a[i][2]);
      input[i][2] += __popc(a[i][1]) + __popc(a[i][3]);
    }
#pragma unroll
    for (u32 j = 0; j < ACROSS / 2; j++) load_fragment<Side::Right, true>(b[j], columns, 16 * j, half);
#pragma unroll
    for (u32 bit = 0; bit < 8; bit++) {
      u32 mask = 0x01010101u << bit, mirrored = 0x80808080u >> bit;
#pragma unroll
      for (u32 i = 0; i < DOWN; i++) {
        u32 bytes[4] = {a[i][0] & mask, a[i][1] & mask, a[i][2] & mask, a[i][3] & mask};
#pragma unroll
        for (u32 j = 0; j < ACROSS; j++) {
          mma_u8(both[i][j], bytes, b[j / 2][j % 2 * 2] & mirrored, b[j / 2][j % 2 * 2 + 1] & mirrored);
        }
      }
    }
  }
#elif __CUDA_ARCH__ >= 800
  DEVICE void add(const uint4* rows, const uint4* columns, u32 half) {
    u32 a[DOWN][4], b[4];
#pragma unroll
    for (u32 i = 0; i < DOWN; i++) {
      load_fragment<Side::Left, true>(a[i], rows, 16 * i, half);
      mma_b1(input[i], a[i], ~0u, ~0u);
    }
#pragma unroll
    for (u32 j = 0; j < ACROSS; j += 2) {
      load_fragment<Side::Right, true>(b, columns, 8 * j, half);
#pragma unroll
      for (u32 i = 0; i < DOWN; i++) {
        mma_b1(both[i][j], a[i], b[0], b[1]);
        mma_b1(both[i][j + 1], a[i], b[2], b[3]);
      }
    }
  }
#else
  // Adding three words bit by bit first saves a `__popc`, which runs at a quarter of the rate.
  static DEVICE u32 count(uint4 a, uint4 b) {
    u32 x = a.x & b.x, y = a.y & b.y, z = a.z & b.z;
    return __popc(x ^ y ^ z) + 2 * __popc((x & y) | (z & (x | y))) + __popc(a.w & b.w);
  }

  DEVICE void add(const uint4* rows, const uint4* columns, u32 half) {
#pragma unroll 1
    for (u32 chunk = 2 * half; chunk < 2 * half + 2; chunk++) {
      uint4 a[2 * DOWN];
#pragma unroll
      for (u32 i = 0; i < 2 * DOWN; i++) {
        a[i] = rows[chunk_at(8 * i + lane() / 4, chunk)];
        input[i / 2][i % 2 * 2] += count(a[i], a[i]);
      }
#pragma unroll
      for (u32 j = 0; j < 2 * ACROSS; j++) {
        uint4 b = columns[chunk_at(j / 2 * 8 + lane() % 4 * 2 + j % 2, chunk)];
#pragma unroll
        for (u32 i = 0; i < 2 * DOWN; i++) both[i / 2][j / 2][i % 2 * 2 + j % 2] += count(a[i], b);
      }
    }
  }
#endif

  // Follows the last `add`. On bytes, each of four lanes has counted a quarter of a row.
  DEVICE void finish() {
    if constexpr (ON_BYTES) {
#pragma unroll
      for (u32 i = 0; i < DOWN * 4; i++) {
        u32& own = input[i / 4][i % 4];
        if (i % 2 == 0) own += __shfl_xor_sync(ALL_LANES, own, 1), own += __shfl_xor_sync(ALL_LANES, own, 2);
#pragma unroll
        for (u32 j = 0; j < ACROSS; j++) both[i / 4][j][i % 4] = (both[i / 4][j][i % 4] >> 7) + ZERO;
      }
    }
  }

  // The first two terms plus twice the depth, for the lane's row `i` and its column `j`. Adding the
  // depth keeps the addend below 2^25, where a float holds every even number.
  DEVICE float sum(u32 i, u32 j, u32 depth) const {
    float addend = float(int(2 * (depth - input[i / 2][i % 2 * 2])) - (1 << 25));
    return fmaf(__uint_as_float(both[i / 2][j / 2][i % 2 * 2 + j % 2]), 4.0f, addend);
  }
};

// A block of WARPS warps, one below the other, keeps up to STAGES tiles of each factor in flight.
// ROW_LANES neighbouring lanes copy a row, in pieces of PIECE words, which never straddle taps.
// UNROLLED is 1, or the number of stages.
template <u32 WARPS, u32 WARP_ROWS, u32 COLUMNS, u32 STAGES, u32 PIECE, u32 ROW_LANES, u32 UNROLLED, class Known, class Epilogue>
struct BinaryConv {
  typedef BinarySizes<Known::FIXED> Sizes;
  static constexpr u32 THREADS = 32 * WARPS, ROWS = WARPS * WARP_ROWS, STAGE_CHUNKS = (ROWS + COLUMNS) * LINE_CHUNKS;
  static constexpr u32 ROWS_AT_ONCE = THREADS / ROW_LANES, COPIED_ROWS = ROWS / ROWS_AT_ONCE, LANE_ROWS = WARP_ROWS / 8;
  // Where bits become bytes, the assembler would spill to fit four blocks, and shared memory may hold only two.
  static constexpr u32 BLOCKS = ON_BYTES ? 2 : 0;

  struct Args {
    const u32* x;
    const uint4* packed;
    const float* terms;
    u32 rows;
    Sizes sizes;
    typename Epilogue::Args epilogue;
  };

  static DEVICE u32 buffer(u32 stage) { return stage % STAGES * STAGE_CHUNKS; }

  static DEVICE void start_copies(const Args& args, const Sizes& sizes, const Position (&outputs)[COPIED_ROWS],
                                  u32 first_column, u32 stage) {
    u32 tile = buffer(stage);
    u32 group = sizes.padded_columns.divide(first_column);
#pragma unroll
    for (u32 turn = 0; turn < LINE_WORDS; turn += PIECE * ROW_LANES) {
      // A half of a line that lies past the depth is never multiplied.
      if (stage * LINE_WORDS + turn / 8 * 8 >= sizes.depth_words()) break;
      u32 word = turn + threadIdx.x % ROW_LANES * PIECE;
      // Where the lanes of a row are known to share a tap, it is a constant.
      u32 in_tap = Known::FIXED && sizes.words.value % (PIECE * ROW_LANES) == 0 ? word - turn : 0;
      u32 tap = stage * LINE_WORDS + word - in_tap, within = sizes.words.split(tap) + in_tap;
      Position tap_position = sizes.window.tap_position(tap);
#pragma unroll
      for (u32 i = 0; i < COPIED_ROWS; i++) {
        Cell cell = sizes.window.source_cell(outputs[i], tap_position);
        bool present = tap < sizes.window.taps && cell.inside;
        u32 from = present ? (cell.row * sizes.groups.value + group) * sizes.words.value + within : 0;
        uint4* chunk = shared<uint4>() + chunk_at(threadIdx.x / ROW_LANES, word / 4) + (tile + i * ROWS_AT_ONCE * LINE_CHUNKS);
        copy_async<4 * PIECE>(reinterpret_cast<u32*>(chunk) + word % 4, args.x + from, present);
      }
    }
    const uint4* weights = args.packed + (first_column * LINE_CHUNKS + threadIdx.x) + stage * sizes.all_columns() * LINE_CHUNKS;
#pragma unroll
    for (u32 i = 0; i < COLUMNS * LINE_CHUNKS; i += THREADS) {
      copy_async<16>(shared<uint4>() + threadIdx.x + (tile + ROWS * LINE_CHUNKS + i), weights + i, true);
    }
  }

  static DEVICE void run(const Args& args) {
    const Sizes& sizes = Known::sizes(args.sizes);
    u32 column_tiles = sizes.all_columns() / COLUMNS;
    u32 first_row = blockIdx.x / column_tiles * ROWS, first_column = blockIdx.x % column_tiles * COLUMNS;
    Position outputs[COPIED_ROWS];
#pragma unroll
    for (u32 i = 0; i < COPIED_ROWS; i++) {
      u32 row = first_row + threadIdx.x / ROW_LANES + i * ROWS_AT_ONCE;
      outputs[i] = sizes.window.output_position(least(row, args.rows - 1));
    }

#pragma unroll(Known::FIXED ? STAGES - 1 : 1)
    for (u32 stage = 0; stage < STAGES - 1; stage++) {
      if (stage < sizes.stages()) start_copies(args, sizes, outputs, first_column, stage);
      commit_copies();
    }
    Counts<WARP_ROWS / 16, COLUMNS / 8> counts;
#pragma unroll UNROLLED
    for (u32 stage = 0; stage < sizes.stages(); stage++) {
      wait_for_copies<STAGES - 2>();
      // This stage has arrived for all, and all are done with the one whose buffer is filled next.
      __syncthreads();
      if (stage + STAGES - 1 < sizes.stages()) start_copies(args, sizes, outputs, first_column, stage + STAGES - 1);
      commit_copies();
      const uint4* rows = shared<uint4>() + warp() * WARP_ROWS * LINE_CHUNKS + buffer(stage);
      const uint4* columns = shared<uint4>() + ROWS * LINE_CHUNKS + buffer(stage);
      counts.add(rows, columns, 0);
      if (stage * LINE_WORDS + 8 < sizes.depth_words()) counts.add(rows, columns, 1);
    }
    counts.finish();

    u32 row = first_row + warp() * WARP_ROWS + lane() / 4, kinds[LANE_ROWS];
#pragma unroll
    for (u32 i = 0; i < LANE_ROWS; i++) kinds[i] = sizes.kind(row + 8 * i);
    u32 group = first_column, column = sizes.padded_columns.split(group);
    TileEpilogue<Epilogue, ROWS, COLUMNS> out = {args.epilogue, first_row, group * sizes.columns + column, (group + 1) * sizes.columns};
#pragma unroll
    for (u32 run = 0; run < COLUMNS / 32; run++) {
      u32 padded = first_column + 32 * run + lane() % 4 * RUN;
      float sums[LANE_ROWS][RUN];
#pragma unroll
      for (u32 i = 0; i < LANE_ROWS; i++) {
        load_run<F32, true>(args.terms, kinds[i], padded, sizes.all_columns(), sums[i]);
#pragma unroll
        for (u32 j = 0; j < RUN; j++) sums[i][j] += counts.sum(i, RUN * run + j, 32 * sizes.depth_words());
      }
      out.finish(warp(), 32 * run, sums, [&](u32 i) { return Cell{row + 8 * i, row + 8 * i < args.rows}; });
    }
    out.end();
  }
};
