// What the fast products share: sizes known at compile time, tiles in shared memory, and epilogues.

// A kernel reads its sizes through one of these two. `Fixed` lists the same words as constants.
struct Given {
  static constexpr bool FIXED = false;
  template <class Sizes>
  static DEVICE const Sizes& sizes(const Sizes& given) { return given; }
};

template <u32... WORDS>
struct Fixed {
  static constexpr bool FIXED = true;
  template <class Sizes>
  static DEVICE Sizes sizes(const Sizes&) { return Sizes{WORDS...}; }
};

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }

// A tile is a list of lines, each of four chunks of 16 bytes. Chunks are swizzled within a line so
// that no bank is asked twice, whether eight lanes take one chunk of eight lines, two of four or
// four of two.
constexpr u32 LINE_CHUNKS = 4;

DEVICE u32 chunk_at(u32 line, u32 chunk) { return line * LINE_CHUNKS + (chunk ^ ((line & 2) | (line >> 2 & 1))); }

// The line of a column of the right factor, and the other way round. `mma.sync` gives a lane the sums
// of two neighbouring lines of every eight, and this order makes those of 32 lines a run.
DEVICE u32 line_of(u32 column) { return (column & ~30u) | (column & 6) << 2 | (column >> 2 & 6); }

#if __CUDA_ARCH__ >= 800

enum class Side { Left, Right };

// Half the depth of a tile, for 16 rows of the left factor or two times 8 columns of the right.
// Either each of those has a line (ALONG_DEPTH), or each 32 of them have a line for each depth.
template <Side SIDE, bool ALONG_DEPTH>
DEVICE void load_fragment(u32 (&fragment)[4], const uint4* tile, u32 outer, u32 half) {
  u32 low = lane() / 8 % 2, high = lane() / 16;
  u32 across = SIDE == Side::Left ? low : high, deep = SIDE == Side::Left ? high : low;
  // What the lanes share is added last, so that it becomes the instruction's constant offset.
  const uint4* own = tile + (ALONG_DEPTH ? chunk_at(lane() % 8 + 8 * across, 2 * half + deep)
                                         : chunk_at(lane() % 8 + 8 * deep, outer / 8 % 4 + across));
  load_matrices<!ALONG_DEPTH>(fragment, own + (ALONG_DEPTH ? outer : outer / 32 * 32 + 16 * half) * LINE_CHUNKS);
}

#endif

// Runs the epilogue on one run of COUNT rows. `row(i)` is a `Cell` of the result.
// With all loads ahead of all stores, they overlap, and what the rows share is loaded once.
template <class Epilogue, u32 COUNT, class Sum, class Row, class... Totals>
DEVICE void finish_runs(const typename Epilogue::Args& args, u32 column, const Sum (&sums)[COUNT][RUN], Row row, Totals&... totals) {
  typename Epilogue::Inputs inputs[COUNT];
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) Epilogue::fetch(args, row(i).inside ? row(i).row : 0, column, inputs[i]);
#pragma unroll
  for (u32 i = 0; i < COUNT; i++) {
    if (row(i).inside) Epilogue::finish(args, row(i).row, column, inputs[i], sums[i], totals...);
  }
}

template <class Epilogue, class = void>
constexpr bool HAS_SUMS = false;
template <class Epilogue>
constexpr bool HAS_SUMS<Epilogue, decltype(void(sizeof(typename Epilogue::Sums)))> = true;

// In `sums.cu`, which comes with an epilogue that has sums.
template <class Program>
struct ColumnSums;

// The epilogue of a block, with any column sums. For those, the tile's rows are neighbours in the result.
template <class Epilogue, u32 ROWS, u32 COLUMNS>
struct TileEpilogue {
  const typename Epilogue::Args& args;
  u32 first_row, first_column, end_column;

  // A whole warp calls it, for each of its pieces of 32 columns from `within` on. A lane has run
  // `lane() % 4` of the rows `lane() / 4 + 8 i`. For sums, the piece is one band: 32 rows.
  template <u32 COUNT, class Sum, class Row>
  DEVICE void finish(u32 band, u32 within, const Sum (&sums)[COUNT][RUN], Row row) const {
    within += lane() % 4 * RUN % COLUMNS;
    bool inside = first_column + within < end_column;
    if constexpr (HAS_SUMS<Epilogue>) {
      static_assert(COUNT == 4);
      typename Epilogue::Sums own = {};
      if (inside) finish_runs<Epilogue>(args, first_column + within, sums, row, own);
      ColumnSums<Epilogue>{args, ROWS / 32, COLUMNS}.add_band(own, 4, lane() / 4, band, within);
    } else if (inside) {
      finish_runs<Epilogue>(args, first_column + within, sums, row);
    }
  }

  // All of it, for a tile of sums in shared memory, and a result of so many rows.
  DEVICE void finish_from(const float* tile, u32 stride, u32 rows) const {
#pragma unroll 1
    for (u32 piece = warp(); piece < ROWS / 32 * (COLUMNS / 32); piece += blockDim.x / 32) {
      u32 band = piece / (COLUMNS / 32), within = piece % (COLUMNS / 32) * 32, row = 32 * band + lane() / 4;
      float sums[4][RUN];
#pragma unroll
      for (u32 i = 0; i < 4; i++) load_run<F32, true>(tile, row + 8 * i, within + lane() % 4 * RUN, stride, sums[i]);
      finish(band, within, sums, [&](u32 i) { return Cell{first_row + row + 8 * i, first_row + row + 8 * i < rows}; });
    }
    end();
  }

  // The whole block calls it, last.
  DEVICE void end() const {
    if constexpr (HAS_SUMS<Epilogue>) ColumnSums<Epilogue>{args, ROWS / 32, COLUMNS}.store(first_row / ROWS, first_column, end_column);
  }
};
