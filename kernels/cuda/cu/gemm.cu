// Implicit GEMM for floats, a tile of the result to a block. A main loop brings the factors into shared
// memory, and a core multiplies them. `pipeline.cu` has a second main loop.

// A core multiplies this many terms at a time.
constexpr u32 TILE_THREADS = 128, STEP_DEPTH = LINE_CHUNKS * RUN;

// A block's part of a factor: the rows or columns from `first` on. `locate(outer, k)` is a `Place`.
template <class Locate>
struct Panel {
  const void* data;
  u32 first, outers;
  int fill;
  Locate locate;
};

// A thread's share of one step of a factor: a chunk of every 32nd line, all at one depth.
// A factor is WHOLE if none of its runs straddles the end of a row or of a group, and ALONG its depth
// if neighbours in memory are neighbours in k.
template <class T, bool WHOLE, bool ALONG, u32 OUTERS>
struct Factor {
  typedef T Element;
  static constexpr bool ALONG_DEPTH = ALONG;
  static constexpr u32 SIZE = OUTERS, RUNS = SIZE / 32;

  Staged<T, WHOLE> runs[RUNS];

  static DEVICE u32 line() { return threadIdx.x / LINE_CHUNKS; }
  static DEVICE u32 chunk() { return threadIdx.x % LINE_CHUNKS; }
  // Of element `j` of run `i`.
  static DEVICE u32 outer(u32 i, u32 j) { return 32 * i + (ALONG ? line() : chunk() * RUN + j); }
  static DEVICE u32 depth(u32 j) { return ALONG ? chunk() * RUN + j : line(); }

  template <class Locate>
  DEVICE void fetch(const Panel<Locate>& panel, u32 start, u32 end) {
#pragma unroll
    for (u32 j = 0; j < (WHOLE ? 1 : RUN); j++) {
#pragma unroll
      for (u32 i = 0; i < RUNS; i++) {
        u32 at = panel.first + outer(i, j), k = start + depth(j);
        runs[i].fetch(panel.data, panel.locate(at, k), at < panel.outers && k < end, panel.fill, j);
      }
    }
  }
};

// Sums leave through shared memory, in rows that are this much longer than the tile's.
constexpr u32 SKEW = 8;

// Fused multiply-adds in f32, in the order of k. A thread holds squares of 4 by 4 sums.
template <class Left, class Right>
struct FloatCore {
  static constexpr u32 THREADS_ACROSS = 8, THREADS_DOWN = TILE_THREADS / THREADS_ACROSS;
  static constexpr u32 DOWN = Left::SIZE / THREADS_DOWN, ACROSS = Right::SIZE / THREADS_ACROSS;
  static constexpr u32 LEFT_CHUNKS = Left::SIZE * STEP_DEPTH / 4, RIGHT_CHUNKS = Right::SIZE * STEP_DEPTH / 4;

  float sums[DOWN][ACROSS] = {};

  // A tile has a row for each k, swizzled so that neither way of filling it asks a bank twice.
  template <class F>
  static DEVICE u32 at(u32 outer, u32 k) { return k * F::SIZE + (outer ^ (F::ALONG_DEPTH ? k & 24 : k % 2 * 4)); }

  template <class F>
  static DEVICE void store(const F& factor, uint4* tile) {
    float* floats = reinterpret_cast<float*>(tile);
#pragma unroll
    for (u32 i = 0; i < F::RUNS; i++) {
      const auto& run = factor.runs[i];
#pragma unroll
      for (u32 j = 0; j < RUN; j += F::ALONG_DEPTH ? 1 : 4) {
        float* to = floats + at<F>(F::outer(0, j), F::depth(j)) + 32 * i;
        if constexpr (F::ALONG_DEPTH) *to = run.value(j);
        else *reinterpret_cast<float4*>(to) = {run.value(j), run.value(j + 1), run.value(j + 2), run.value(j + 3)};
      }
    }
  }

  template <class F, u32 COUNT>
  static DEVICE void load(float (&values)[COUNT], const uint4* tile, u32 first, u32 k) {
#pragma unroll
    for (u32 i = 0; i < COUNT; i += 4) {
      float4 four = *reinterpret_cast<const float4*>(reinterpret_cast<const float*>(tile) + at<F>(first, k) + i * (F::SIZE / COUNT));
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  }

  static DEVICE u32 first_row() { return threadIdx.x / THREADS_ACROSS * 4; }
  static DEVICE u32 first_column() { return threadIdx.x % THREADS_ACROSS * 4; }

  DEVICE void multiply(const uint4* left, const uint4* right) {
#pragma unroll 1
    for (u32 run = 0; run < LINE_CHUNKS; run++) {
#pragma unroll
      for (u32 k = 0; k < RUN; k++) {
        float a[DOWN], b[ACROSS];
        load<Left>(a, left, first_row(), run * RUN + k);
        load<Right>(b, right, first_column(), run * RUN + k);
#pragma unroll
        for (u32 i = 0; i < DOWN * ACROSS; i++) {
          sums[i / ACROSS][i % ACROSS] = fmaf(a[i / ACROSS], b[i % ACROSS], sums[i / ACROSS][i % ACROSS]);
        }
      }
    }
  }

  DEVICE void unload(float* tile) const {
#pragma unroll
    for (u32 i = 0; i < DOWN; i++) {
      float* row = tile + (first_row() + i / 4 * 4 * THREADS_DOWN + i % 4) * (Right::SIZE + SKEW) + first_column();
#pragma unroll
      for (u32 j = 0; j < ACROSS; j += 4) {
        *reinterpret_cast<float4*>(row + j * THREADS_ACROSS) = {sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
      }
    }
  }
};

#if __CUDA_ARCH__ >= 800

template <class F, class T>
constexpr bool HOLDS = SAME<typename F::Element, T>;

// What a warp reads of one step of a factor: the rows or columns from `first` on.
template <Side SIDE, class F>
struct Fragments {
  const uint4* tile;
  u32 first;

  // What is left of `first` is mostly zero, so that the offsets of the loads are constants.
  DEVICE Fragments(const uint4* tile, u32 first) : tile(tile + first / 32 * 32 * LINE_CHUNKS), first(first % 32) {}

  template <u32 LIMBS>
  DEVICE void load(u32 (&limbs)[LIMBS][4], u32 outer, u32 half) const {
#pragma unroll
    for (u32 limb = 0; limb < LIMBS; limb++) {
      load_fragment<SIDE, F::ALONG_DEPTH>(limbs[limb], tile + limb * F::SIZE * LINE_CHUNKS, first + outer, half);
    }
  }

  // The tile's row that the warps multiply as this one.
  static DEVICE u32 row(u32 outer) { return outer; }
};

// Tensor cores. With an F32 factor, both factors are cut into BF16 limbs, each with its own tile.
template <class Left, class Right>
struct TensorCore {
  static constexpr bool CUT = HOLDS<Left, F32> || HOLDS<Right, F32>, ON_F16 = !CUT && (HOLDS<Left, F16> || HOLDS<Right, F16>);
  template <class F>
  static constexpr u32 LIMBS = HOLDS<F, F32> ? 3 : CUT && HOLDS<F, F16> ? 2 : 1;
  static constexpr u32 LEFT_LIMBS = LIMBS<Left>, RIGHT_LIMBS = LIMBS<Right>;
  static constexpr u32 LEFT_CHUNKS = LEFT_LIMBS * Left::SIZE * LINE_CHUNKS, RIGHT_CHUNKS = RIGHT_LIMBS * Right::SIZE * LINE_CHUNKS;
  // Four warps in a column or in a square, whichever loads fewer fragments.
  static constexpr u32 WARPS_ACROSS = LEFT_CHUNKS < 2 * RIGHT_CHUNKS ? 2 : 1;
  static constexpr u32 DOWN = Left::SIZE * WARPS_ACROSS / 64, ACROSS = Right::SIZE / WARPS_ACROSS / 8;

  float sums[DOWN][ACROSS][4] = {};

  template <class F>
  static DEVICE void store(const F& factor, uint4* tile) {
    uint4* own = tile + chunk_at(F::line(), F::chunk());
#pragma unroll
    for (u32 i = 0; i < F::RUNS; i++) {
#pragma unroll
      for (u32 limb = 0; limb < LIMBS<F>; limb++) {
        auto pair = [&](u32 j) { return factor.runs[i].template pair<LIMBS<F>, ON_F16 ? 0x3C00 : 0x3F80>(j, limb); };
        own[(limb * F::SIZE + 32 * i) * LINE_CHUNKS] = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
  }

  static DEVICE u32 first_row() { return warp() / WARPS_ACROSS * 16 * DOWN; }
  static DEVICE u32 first_column() { return warp() % WARPS_ACROSS * 8 * ACROSS; }

  // Tensor cores truncate their sums. For an F32 factor they therefore start from zero each time,
  // with the smallest limbs, and the running sum is kept by additions that round to nearest.
  static DEVICE void add(float (&sum)[4], const u32 (&a)[LEFT_LIMBS][4], const u32 (&b)[RIGHT_LIMBS][4], u32 at) {
    if constexpr (ON_F16) {
      mma_f16(sum, a[0], b[0][at], b[0][at + 1]);
    } else if constexpr (!CUT) {
      mma_bf16(sum, a[0], b[0][at], b[0][at + 1]);
    } else {
      float part[4] = {};
#pragma unroll
      for (int limb = LEFT_LIMBS * RIGHT_LIMBS - 1; limb >= 0; limb--) {
        const u32* right = b[limb % RIGHT_LIMBS] + at;
        mma_bf16(part, a[limb / RIGHT_LIMBS], right[0], right[1]);
      }
#pragma unroll
      for (u32 i = 0; i < 4; i++) sum[i] += part[i];
    }
  }

  DEVICE void multiply(const uint4* left, const uint4* right) {
    Fragments<Side::Left, Left> rows(left, first_row());
    Fragments<Side::Right, Right> columns(right, first_column());
#pragma unroll(CUT ? 1 : 2)
    for (u32 half = 0; half < 2; half++) {
      u32 a[DOWN][LEFT_LIMBS][4], b[ACROSS / 2][RIGHT_LIMBS][4];
#pragma unroll
      for (u32 i = 0; i < DOWN; i++) rows.load(a[i], 16 * i, half);
#pragma unroll
      for (u32 j = 0; j < ACROSS; j++) {
        if (j % 2 == 0) columns.load(b[j / 2], 8 * j, half);
#pragma unroll
        for (u32 i = 0; i < DOWN; i++) add(sums[i][j], a[i], b[j / 2], j % 2 * 2);
      }
    }
  }

  DEVICE void unload(float* tile) const {
#pragma unroll
    for (u32 i = 0; i < 2 * DOWN; i++) {
      u32 own = Fragments<Side::Left, Left>::row(first_row() + 8 * i + lane() / 4);
      float* row = tile + own * (Right::SIZE + SKEW) + first_column() + lane() % 4 * 2;
#pragma unroll
      for (u32 j = 0; j < ACROSS; j++) {
        *reinterpret_cast<float2*>(row + 8 * j) = {sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]};
      }
    }
  }
};

#endif

// The main loop for factors that must be gathered, widened or cut. They pass through registers, where
// they take the form that the core multiplies, into a double buffer.
template <template <class, class> class Core, class Left, class Right>
struct ThroughRegisters {
  typedef Core<Left, Right> Sums;
  static constexpr u32 ROWS = Left::SIZE, COLUMNS = Right::SIZE;

  template <class Rows, class Columns>
  static DEVICE void run(Sums& core, const Rows& rows, const Columns& columns, u32 start, u32 end) {
    Left left;
    Right right;
    auto fetch = [&](u32 k) { left.fetch(rows, k, end), right.fetch(columns, k, end); };
    fetch(start);
#pragma unroll 1
    for (u32 k = start; k < end; k += STEP_DEPTH) {
      // Whoever fills a buffer has passed the barrier that followed its last use.
      uint4* buffer = shared<uint4>() + k / STEP_DEPTH % 2 * (Sums::LEFT_CHUNKS + Sums::RIGHT_CHUNKS);
      Sums::store(left, buffer);
      Sums::store(right, buffer + Sums::LEFT_CHUNKS);
      __syncthreads();
      if (k + STEP_DEPTH < end) fetch(k + STEP_DEPTH);
      core.multiply(buffer, buffer + Sums::LEFT_CHUNKS);
    }
  }
};

template <class Kind, class MainLoop, class Known, class Epilogue>
struct Gemm {
  static constexpr u32 ROWS = MainLoop::ROWS, COLUMNS = MainLoop::COLUMNS;
  // Two blocks leave each thread all the registers that it can have.
  static constexpr u32 BLOCKS = 2;

  struct Args {
    const void *left, *right;
    u32 m, n, depth;
    // Slice `i` sums `split_depth` terms from `i * split_stride` on.
    u32 split_depth, split_stride;
    Divisor column_tiles, row_tiles, groups;
    typename Kind::Sizes sizes;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    const typename Kind::Sizes& sizes = Known::sizes(args.sizes);
    u32 slice = blockIdx.x, first_column = args.column_tiles.split(slice) * COLUMNS;
    u32 first_row = args.row_tiles.split(slice) * ROWS, group = args.groups.split(slice);
    Part part = {group, slice};
    u32 start = slice * args.split_stride, end = least(Kind::depth(sizes, part, args.depth), start + args.split_depth);

    auto left = [&](u32 m, u32 k) { return Kind::left(sizes, part, m, k); };
    auto right = [&](u32 n, u32 k) { return Kind::right(sizes, part, n, k); };
    typename MainLoop::Sums core;
    MainLoop::run(core, Panel<decltype(left)>{args.left, first_row, args.m, int(sizes.fill), left},
                  Panel<decltype(right)>{args.right, first_column, args.n, 0, right}, start, end);
    __syncthreads();
    core.unload(shared<float>());
    __syncthreads();

    if constexpr (HAS_SUMS<Epilogue>) {
      TileEpilogue<Epilogue, ROWS, COLUMNS> out = {args.epilogue, first_row, group * args.n + first_column, (group + 1) * args.n};
      out.finish_from(shared<float>(), COLUMNS + SKEW, args.m);
    } else {
      finish(args, sizes, part, first_row, first_column);
    }
  }

  static DEVICE void finish(const Args& args, const typename Kind::Sizes& sizes, Part part, u32 first_row, u32 first_column) {
    constexpr u32 ROW_RUNS = COLUMNS / RUN, STEP = TILE_THREADS / ROW_RUNS, COUNT = ROWS / STEP < 4 ? ROWS / STEP : 4;
    u32 column = threadIdx.x % ROW_RUNS * RUN;
    if (first_column + column >= args.n) return;
#pragma unroll 1
    for (u32 row = threadIdx.x / ROW_RUNS; row < ROWS && first_row + row < args.m; row += COUNT * STEP) {
      float sums[COUNT][RUN];
#pragma unroll
      for (u32 i = 0; i < COUNT; i++) load_run<F32, true>(shared<float>(), row + i * STEP, column, COLUMNS + SKEW, sums[i]);
      finish_runs<Epilogue>(args.epilogue, part.group * args.n + first_column + column, sums,
                            [&](u32 i) { return Kind::result(sizes, part, first_row + row + i * STEP, args.m); });
    }
  }
};
