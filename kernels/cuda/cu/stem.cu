// A convolution of floats with fewer channels than a run, and its weight gradient. No load could bring
// a chunk of terms, so each lane gathers just the elements that it multiplies, straight into registers.
// An element's address is a window's offset plus a term's, and one AND says whether it is padding.

constexpr u32 STEM_WARPS = 4;

// A window or a term. `taps` has a bit for each tap of each axis: a window's are those that lie in the
// padding, and a term's are its own. Offsets wrap.
struct alignas(8) Reach {
  u32 offset, taps;

  DEVICE Reach of_lane(u32 lane) const { return {__shfl_sync(ALL_LANES, offset, lane), __shfl_sync(ALL_LANES, taps, lane)}; }
};

// Every window has this bit, and so do the terms past the depth.
constexpr u32 NO_TAP = 1u << 31;

template <class Sizes>
DEVICE Reach window_reach(const Sizes& sizes, u32 row, u32 end) {
  Position output = sizes.window.output_position(row);
  u32 offset = output.batch, taps = NO_TAP, bit = 1;
#pragma unroll
  for (int i = 0; i < 3; i++) {
    const auto& axis = sizes.window.axes[i];
    u32 start = output.at[i] * axis.stride.value;
    offset = offset * axis.input.value + start;
    for (u32 tap = 0; tap < axis.size.value; tap++, bit <<= 1) {
      if (start + tap * axis.dilation - axis.before >= axis.input.value) taps |= bit;
    }
  }
  return {offset * sizes.inputs, row < end ? taps : ~0u};
}

template <class Sizes>
DEVICE Reach term_reach(const Sizes& sizes, u32 term) {
  u32 channel = sizes.group_inputs.split(term), offset = 0, taps = 0, bit = 1;
  if (term >= sizes.window.taps) return {0, NO_TAP};
  Position tap = sizes.window.tap_position(term);
#pragma unroll
  for (int i = 0; i < 3; i++) {
    const auto& axis = sizes.window.axes[i];
    offset = offset * axis.input.value + tap.at[i] * axis.dilation - axis.before;
    taps |= bit << tap.at[i];
    bit <<= axis.size.value;
  }
  return {offset * sizes.inputs + channel, taps};
}

// The element under a term, or that of a later channel.
template <class Stored>
DEVICE Stored gather(const void* x, Reach window, Reach term, u32 channel = 0) {
  const Stored* from = static_cast<const Stored*>(x) + (window.offset + term.offset) + channel;
  return window.taps & term.taps ? Stored(0) : *from;
}

DEVICE u32 join(u32 low, u32 high) { return low | high << 16; }

template <class Sizes>
constexpr bool IS_FIXED = SAME<Sizes, ConvSizes<true>>;

// A core multiplies for one warp. Its lane `4 g + t` has the rows `g + 8 i` of 32.
//
// `forward` is given each lane's `own` window. Of each 32 columns, a lane gets run `t`. If there are only 16,
// it gets run `t % 2`, for every other row from `t / 2` on.
//
// `weight_grad` adds 32 positions, each lane's `own`. A lane has quarter `t` of the columns.

// Fused multiply-adds in f32, in the order of k. WHOLE is as for `load_run`.
template <class X, class Y, bool WHOLE>
struct FloatStem {
  template <class Sizes, u32 RUNS, u32 ROWS>
  static DEVICE void forward(const Sizes& sizes, const void* x, const void* weights, const void*, Reach own, u32 column_tile,
                             float (&sums)[RUNS][ROWS][RUN]) {
    constexpr u32 COLUMNS = RUNS * ROWS * RUN;
    u32 first = column_tile * COLUMNS + lane() % 4 * RUN % COLUMNS, last = (sizes.outputs - 1) / RUN * RUN;
    Reach windows[ROWS];
#pragma unroll
    for (u32 i = 0; i < ROWS; i++) windows[i] = own.of_lane(lane() / 4 + lane() % 4 * RUN / COLUMNS * 8 + 32 / ROWS * i);
    // A pointer that steps, unlike an index, leaves the loads constant offsets.
    auto row = static_cast<const typename Y::Stored*>(weights);
    u32 pitch = sizes.outputs;
    if constexpr (Y::PACKED) pitch = packed_row_bytes(sizes.outputs * Y::BITS);
#pragma unroll(IS_FIXED<Sizes> && COLUMNS == 16 ? 9 : 1)
    for (u32 tap = 0; tap < sizes.window.taps; tap++) {
      Reach term = term_reach(sizes, tap * sizes.inputs);
      for (u32 channel = 0; channel < sizes.inputs; channel++, row += pitch) {
        float a[ROWS], b[RUN];
#pragma unroll
        for (u32 i = 0; i < ROWS; i++) a[i] = X::decode(gather<typename X::Stored>(x, windows[i], term, channel));
#pragma unroll
        for (u32 run = 0; run < RUNS; run++) {
          load_run<Y, WHOLE>(row, 0, least(first + 32 * run, last), sizes.outputs, b);
#pragma unroll
          for (u32 at = 0; at < ROWS * RUN; at++) sums[run][at / RUN][at % RUN] = fmaf(a[at / RUN], b[at % RUN], sums[run][at / RUN][at % RUN]);
        }
      }
    }
  }

  template <class Sizes, u32 QUARTER>
  static DEVICE void weight_grad(const Sizes& sizes, const void* x, const void* dy, Reach own, const Reach (&terms)[4], u32 first,
                                 u32 end, u32 first_column, float (&sums)[4][QUARTER]) {
    typedef typename Y::Stored Stored;
    struct alignas(4 * sizeof(Stored)) Four { Stored at[4]; };
    const Stored* row = static_cast<const Stored*>(dy) + first * sizes.outputs;
#pragma unroll 4
    for (u32 at = 0; at < 32; at++, row += sizes.outputs) {
      Reach window = own.of_lane(at);
      float a[4];
#pragma unroll
      for (u32 i = 0; i < 4; i++) a[i] = X::decode(gather<typename X::Stored>(x, window, terms[i]));
#pragma unroll
      for (u32 j = 0; j < QUARTER; j += 4) {
        const Stored* from = row + least(first_column + lane() % 4 * QUARTER + j, sizes.outputs - 4);
        Four b = {};
        if (first + at < end) b = *reinterpret_cast<const Four*>(from);
#pragma unroll
        for (u32 i = 0; i < 16; i++) sums[i / 4][j + i % 4] = fmaf(a[i / 4], Y::decode(b.at[i % 4]), sums[i / 4][j + i % 4]);
      }
    }
  }
};

#if __CUDA_ARCH__ >= 800

// `line_of` makes runs of 32 lines, so a tile of 16 columns has each of them twice.
template <u32 COLUMNS>
constexpr u32 STEM_LINES = COLUMNS < 32 ? 32 : COLUMNS;

// Makes the table of terms, and lays the weights out as fragments of halves: for each tile of columns,
// each step of 16 terms and each 16 lines, a chunk for each lane. A thread makes one word.
template <class H, class W, u32 COLUMNS>
struct PackStem {
  struct Args {
    const void* weights;
    u32* packed;
    Reach* terms;
    u32 words, steps;
    ConvSizes<false> sizes;
  };

  static DEVICE void run(const Args& args) {
    constexpr u32 CHUNKS = STEM_LINES<COLUMNS> / 16;
    const auto& sizes = args.sizes;
    u32 index = thread_in_grid(), word = index % 4, reader = index / 4 % 32, step = index / 128 / CHUNKS;
    if (index >= args.words) return;
    if (index < 16 * args.steps) args.terms[index] = term_reach(sizes, index);
    u32 line = index / 128 % CHUNKS * 16 + word / 2 * 8 + reader / 4;
    u32 column = step / args.steps * COLUMNS + line_of(line) % COLUMNS, k = step % args.steps * 16 + word % 2 * 8 + reader % 4 * 2;
    auto half = [&](u32 k) {
      bool exists = column < sizes.outputs && k < sizes.window.taps * sizes.inputs;
      return exists ? H::encode(load<W>(args.weights, k, column, sizes.outputs)) : 0;
    };
    args.packed[index] = join(half(k), half(k + 1));
  }
};

// Tensor cores, for two factors of the half H.
template <class H>
struct TensorStem {
  static DEVICE u32 pair(const void* x, Reach low_window, Reach low_term, Reach high_window, Reach high_term) {
    return join(gather<u16>(x, low_window, low_term), gather<u16>(x, high_window, high_term));
  }

  // Adds to a lane's columns `j` and `j + NEXT`.
  template <u32 NEXT, u32 COUNT>
  static DEVICE void add(float (&sums)[4][COUNT], u32 j, const u32 (&a)[2][4], u32 b0, u32 b1) {
#pragma unroll
    for (u32 i = 0; i < 4; i += 2) {
      float four[4] = {sums[i][j], sums[i][j + NEXT], sums[i + 1][j], sums[i + 1][j + NEXT]};
      if constexpr (SAME<H, F16>) mma_f16(four, a[i / 2], b0, b1);
      else mma_bf16(four, a[i / 2], b0, b1);
      sums[i][j] = four[0], sums[i][j + NEXT] = four[1], sums[i + 1][j] = four[2], sums[i + 1][j + NEXT] = four[3];
    }
  }

  template <class Sizes, u32 RUNS, u32 ROWS>
  static DEVICE void forward(const Sizes& sizes, const void* x, const void* packed, const void* table, Reach own, u32 column_tile,
                             float (&sums)[RUNS][ROWS][RUN]) {
    u32 steps = (sizes.window.taps * sizes.inputs + 15) / 16;
    Reach windows[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) windows[i] = own.of_lane(lane() / 4 + 8 * i);
    const uint4* terms = static_cast<const uint4*>(table) + lane() % 4;
    const uint4* weights = static_cast<const uint4*>(packed) + (column_tile * steps * 64 * RUNS + lane());
    float all[RUNS][4][RUN] = {};
#pragma unroll(IS_FIXED<Sizes> ? 2 : 1)
    for (u32 step = 0; step < steps; step++, terms += 8, weights += 64 * RUNS) {
      u32 a[2][4];
#pragma unroll
      for (u32 deep = 0; deep < 2; deep++) {
        uint4 two = terms[4 * deep];
#pragma unroll
        for (u32 i = 0; i < 4; i++) a[i / 2][2 * deep + i % 2] = pair(x, windows[i], {two.x, two.y}, windows[i], {two.z, two.w});
      }
#pragma unroll
      for (u32 chunk = 0; chunk < 2 * RUNS; chunk++) {
        uint4 b = weights[32 * chunk];
        add<1>(all[chunk / 2], chunk % 2 * 4, a, b.x, b.y);
        add<1>(all[chunk / 2], chunk % 2 * 4 + 2, a, b.z, b.w);
      }
    }
#pragma unroll
    for (u32 at = 0; at < RUNS * ROWS * RUN; at++) {
      u32 run = at / RUN / ROWS, i = at / RUN % ROWS, j = at % RUN;
      if constexpr (ROWS == 4) sums[run][i][j] = all[run][i][j];
      else sums[run][i][j] = lane() % 4 < 2 ? all[run][2 * i][j] : all[run][2 * i + 1][j];
    }
  }

  // A lane loads an eighth of the columns at once, and gives one to each `mma.sync`.
  template <class Sizes, u32 QUARTER>
  static DEVICE void weight_grad(const Sizes& sizes, const void* x, const void* dy, Reach own, const Reach (&terms)[4], u32 first,
                                 u32 end, u32 first_column, float (&sums)[4][QUARTER]) {
    constexpr u32 EIGHTH = QUARTER / 2;
    u32 column = least(first_column + lane() / 4 * EIGHTH, sizes.outputs - EIGHTH);
    const u16* row = static_cast<const u16*>(dy) + ((first + lane() % 4) * sizes.outputs + column);
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      Reach windows[4];
      Fields<16 * EIGHTH> rows[4] = {};
#pragma unroll
      for (u32 i = 0; i < 4; i++, row += 4 * sizes.outputs) {
        u32 at = 16 * half + 4 * i + lane() % 4;
        windows[i] = own.of_lane(at);
        if (first + at < end) rows[i] = *reinterpret_cast<const Fields<16 * EIGHTH>*>(row);
      }
      u32 a[2][4];
#pragma unroll
      for (u32 at = 0; at < 8; at++) {
        u32 i = at % 4, deep = at / 4;
        a[i / 2][2 * deep + i % 2] = pair(x, windows[2 * deep], terms[i], windows[2 * deep + 1], terms[i]);
      }
#pragma unroll
      for (u32 j = 0; j < EIGHTH; j++) {
        auto b = [&](u32 deep) { return __byte_perm(rows[2 * deep].at[j / 2], rows[2 * deep + 1].at[j / 2], j % 2 ? 0x7632 : 0x5410); };
        add<EIGHTH>(sums, j, a, b(0), b(1));
      }
    }
  }
};

#endif

// A warp takes 32 rows and COLUMNS columns. Only column sums need shared memory or a barrier.
template <class Core, u32 COLUMNS, class Known, class Epilogue>
struct Stem {
  static constexpr u32 RUNS = (COLUMNS + 31) / 32, ROWS = COLUMNS / RUNS / RUN;
  // Other warps hide the wait for a gather, so a narrow tile may not take all the registers.
  static constexpr u32 BLOCKS = COLUMNS == 16 ? 4 : 2;

  struct Args {
    const void *x, *weights, *terms;
    u32 rows;
    Divisor column_tiles;
    ConvSizes<Known::FIXED> sizes;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    const auto& sizes = Known::sizes(args.sizes);
    u32 row_tile = blockIdx.x, column_tile = args.column_tiles.split(row_tile), first_row = (row_tile * STEM_WARPS + warp()) * 32;
    float sums[RUNS][ROWS][RUN] = {};
    Core::forward(sizes, args.x, args.weights, args.terms, window_reach(sizes, first_row + lane(), args.rows), column_tile, sums);

    u32 row = first_row + lane() / 4 + lane() % 4 * RUN / COLUMNS * 8;
    auto cell = [&](u32 i) { return Cell{row + 32 / ROWS * i, row + 32 / ROWS * i < args.rows}; };
    TileEpilogue<Epilogue, 32 * STEM_WARPS, COLUMNS> out = {args.epilogue, row_tile * STEM_WARPS * 32, column_tile * COLUMNS, sizes.outputs};
#pragma unroll
    for (u32 run = 0; run < RUNS; run++) out.finish(warp(), 32 * run, sums[run], cell);
    out.end();
  }
};

// A block takes 32 rows and COLUMNS columns of the weights, and a split of the positions. Its warps
// take 32 positions in turns, and their sums are added in the order of the warps.
template <class Core, u32 COLUMNS, class Known, class Epilogue>
struct StemWeightGrad {
  static constexpr u32 BLOCKS = 2;

  struct Args {
    const void *x, *dy;
    u32 positions, split_positions;
    Divisor column_tiles, row_tiles;
    ConvSizes<Known::FIXED> sizes;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    const auto& sizes = Known::sizes(args.sizes);
    u32 k_split = blockIdx.x, first_column = args.column_tiles.split(k_split) * COLUMNS, first_row = args.row_tiles.split(k_split) * 32;
    u32 start = k_split * args.split_positions, end = least(args.positions, start + args.split_positions);
    Reach terms[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) terms[i] = term_reach(sizes, first_row + lane() / 4 + 8 * i);
    float sums[4][COLUMNS / 4] = {};
#pragma unroll 1
    for (u32 turn = start; turn < end; turn += 32 * STEM_WARPS) {
      u32 first = turn + 32 * warp();
      Core::weight_grad(sizes, args.x, args.dy, window_reach(sizes, first + lane(), end), terms, first, end, first_column, sums);
    }

    float4* own = shared<float4>() + ((32 * warp() + lane() / 4) * COLUMNS / 4 + lane() % 4 * COLUMNS / 16);
#pragma unroll
    for (u32 at = 0; at < COLUMNS / 4; at++) {
      u32 i = at % 4, j = at / 4 * 4;
      own[2 * i * COLUMNS + j / 4] = {sums[i][j], sums[i][j + 1], sums[i][j + 2], sums[i][j + 3]};
    }
    __syncthreads();
    u32 depth = sizes.window.taps * sizes.inputs;
#pragma unroll 1
    for (u32 at = threadIdx.x * RUN; at < 32 * COLUMNS; at += 32 * STEM_WARPS * RUN) {
      u32 row = at / COLUMNS, column = at % COLUMNS;
      if (first_row + row >= depth || first_column + column >= sizes.outputs) break;
      float total[RUN] = {}, part[RUN];
#pragma unroll
      for (u32 i = 0; i < STEM_WARPS; i++) {
        load_run<F32, true>(shared<float>(), 32 * i + row, column, COLUMNS, part);
#pragma unroll
        for (u32 j = 0; j < RUN; j++) total[j] += part[j];
      }
      Epilogue::run(args.epilogue, k_split * depth + first_row + row, first_column + column, total);
    }
  }
};
