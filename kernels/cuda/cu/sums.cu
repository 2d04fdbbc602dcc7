// Column sums, in an order that the rows' positions alone fix. So a map and the epilogue of a product
// give the same bits, whatever their tiles.
//
// Rows form bands of 32. In a band, rows 8 apart are added in turn, and those eight sums as a tree.
// Then neighbouring bands are added in pairs, neighbouring pairs in pairs, and so on. Every sum starts
// from +0, so none is -0, and rows past the end add nothing.

constexpr u32 BAND_ROWS = 32, BAND_LANES = 8;

// The sums of one block, whose tile is a power of two of `bands` high. They pass through shared memory
// from `args.scratch` on, and leave as one row of each sum.
template <class Program>
struct ColumnSums {
  const typename Program::Args& args;
  u32 bands, columns;

  // A whole warp calls it. The lanes that hold one run of a band lie `apart` from each other.
  DEVICE void add_band(const typename Program::Sums& own, u32 apart, u32 turn, u32 band, u32 column) const {
    u32 place = args.scratch;
    Program::for_each_sum(args, own, [&](void*, const auto& values) {
      lines(values, place)[band * columns + column + turn] = across_lanes(values, apart, turn);
    });
  }

  // The whole block calls it.
  DEVICE void store(u32 slab, u32 first_column, u32 end_column) const {
    __syncthreads();
    u32 place = args.scratch;
    Program::for_each_sum(args, {}, [&](void* result, const auto& values) {
      auto all = lines(values, place);
#pragma unroll 1
      for (u32 column = threadIdx.x; column < least(columns, end_column - first_column); column += blockDim.x) {
        static_cast<decltype(all)>(result)[slab * args.columns + first_column + column] = across_bands(all + column);
      }
    });
  }

  // Those of the next sum.
  template <class X>
  DEVICE X* lines(const X (&)[RUN], u32& place) const {
    u32 start = place;
    place += bands * columns * sizeof(X);
    return reinterpret_cast<X*>(shared<u8>() + start);
  }

  // At each level, two lanes trade the halves of their columns. Each ends with column `turn`.
  template <class X>
  static DEVICE X across_lanes(const X (&own)[RUN], u32 apart, u32 turn) {
    auto trade = [&](X low, X high, u32 span) {
      return (turn & span ? high : low) + __shfl_xor_sync(ALL_LANES, turn & span ? low : high, span * apart);
    };
    X four[4];
#pragma unroll
    for (u32 j = 0; j < 4; j++) four[j] = trade(own[j], own[j + 4], 4);
    X low = trade(four[0], four[2], 2), high = trade(four[1], four[3], 2);
    return trade(low, high, 1);
  }

  template <class X>
  DEVICE X across_bands(X* column) const {
    for (u32 span = 1; span < bands; span *= 2) {
      for (u32 band = 0; band < bands; band += 2 * span) column[band * columns] += column[(band + span) * columns];
    }
    return column[0];
  }
};

// Gives each thread one run of four rows of a band, in the place of `Runs`. A warp is up to four runs wide.
struct Bands {
  u32 rows, bands;
  // The tiles of a row, the runs of a warp, and the warps of a band.
  Divisor tiles, runs, warps;

  // Calls `visit(first_row, column, sums)`, and stores the sums. The rows may lie past the end.
  template <class Program, class Visit>
  DEVICE void sum(const typename Program::Args& args, Visit visit) const {
    const ColumnSums<Program> block = {args, bands, warps.value * runs.value * RUN};
    u32 slab = blockIdx.x, first_column = tiles.split(slab) * block.columns;
    u32 rest = threadIdx.x, run = runs.split(rest), turn = rest % BAND_LANES, band = rest / BAND_LANES;
    u32 within = (warps.split(band) * runs.value + run) * RUN;
    typename Program::Sums own = {};
    if (first_column + within < args.columns) visit((slab * bands + band) * BAND_ROWS + turn, first_column + within, own);
    block.add_band(own, runs.value, turn, band, within);
    block.store(slab, first_column, args.columns);
  }
};

template <class Program, class Visit>
DEVICE void for_each_run(const Bands& bands, const typename Program::Args& args, Visit visit) {
  bands.sum<Program>(args, [&](u32 first, u32 column, auto& sums) {
#pragma unroll 1
    for (u32 row = first; row < least(bands.rows, first + BAND_ROWS); row += BAND_LANES) visit(row, column, sums);
  });
}

template <class Program>
struct MapWithSums {
  struct Args {
    Bands bands;
    typename Program::Args program;
  };

  static DEVICE void run(const Args& args) {
    for_each_run<Program>(args.bands, args.program, [&](u32 row, u32 column, auto& sums) { Program::run(args.program, row, column, sums); });
  }
};

// Goes on in pairs, for sum `blockIdx.y`. A block adds 32 times TERMS slabs of RUN columns.
template <class X, u32 SUMS, u32 TERMS>
struct AddSlabs {
  struct Args {
    struct {
      const X* from;
      X* to;
    } sums[SUMS];
    u32 slabs, columns;
    Divisor tiles;
  };

  template <u32 COUNT>
  static DEVICE X add(const Args& args, u32 slab, u32 column) {
    if constexpr (COUNT > 1) return add<COUNT / 2>(args, slab, column) + add<COUNT / 2>(args, slab + COUNT / 2, column);
    else return slab < args.slabs && column < args.columns ? args.sums[blockIdx.y].from[slab * args.columns + column] : X(0);
  }

  static DEVICE void run(const Args& args) {
    u32 part = blockIdx.x, column = args.tiles.split(part) * RUN + threadIdx.x % RUN, lane = threadIdx.x / RUN;
    X* own = shared<X>() + threadIdx.x;
    *own = add<TERMS>(args, (part * 32 + lane) * TERMS, column);
#pragma unroll
    for (u32 span = 1; span < 32; span *= 2) {
      __syncthreads();
      if (lane % (2 * span) == 0) *own += own[span * RUN];
    }
    if (lane == 0 && column < args.columns) args.sums[blockIdx.y].to[part * args.columns + column] = *own;
  }
};
