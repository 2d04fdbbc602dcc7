// Integer codes times integer codes, as an implicit GEMM with exact sums. Both factors stay packed in
// global memory. They pass through registers, where they are widened to bytes, into a double buffer.

// A chunk of a tile holds this many bytes, and a line one stage.
constexpr u32 CHUNK_CODES = 16, STAGE_CODES = LINE_CHUNKS * CHUNK_CODES;

// The packed right factor has, for each slice, group and stage, a line of fields for each column.
struct PackedShape {
  // The depth is that of the deepest slice. The columns of a group are rounded up to whole tiles.
  u32 n, depth;
  Divisor lines, stages, groups;
};

// `mma.sync` wants the right factor along its depth. A thread packs one chunk.
template <class Kind, class T, u32 PIECE, class Known>
struct PackCodes {
  struct Args {
    const void* codes;
    void* packed;
    u32 chunks;
    PackedShape shape;
    typename Kind::Sizes sizes;
  };

  static DEVICE void run(const Args& args) {
    const typename Kind::Sizes& sizes = Known::sizes(args.sizes);
    u32 index = thread_in_grid(), slice = index / LINE_CHUNKS;
    if (index >= args.chunks) return;
    u32 column = line_of(args.shape.lines.split(slice)), stage = args.shape.stages.split(slice), group = args.shape.groups.split(slice);
    Part part = {group, slice};
    u32 first = stage * STAGE_CODES + index % LINE_CHUNKS * CHUNK_CODES, depth = Kind::depth(sizes, part, args.shape.depth);
    StagedCodes<T, CHUNK_CODES, PIECE> codes;
#pragma unroll
    for (u32 i = 0; i < CHUNK_CODES / PIECE; i++) {
      u32 k = first + i * PIECE;
      codes.fetch(args.codes, Kind::right(sizes, part, column, k), column < args.shape.n && k < depth, 0, i);
    }
    typename StagedCodes<T, CHUNK_CODES, CHUNK_CODES>::Piece chunk = {};
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      chunk.at[i * T::BITS / 8] |= (codes.fields(i) & 0xFFFFFFFFu >> (32 - 4 * T::BITS)) << 4 * i * T::BITS % 32;
    }
    if constexpr (T::BITS == 1) static_cast<u16*>(args.packed)[index] = u16(chunk.at[0]);
    else static_cast<decltype(chunk)*>(args.packed)[index] = chunk;
  }
};

// A warp's sums, for 16 DOWN rows and 8 ACROSS columns, laid out as `mma.sync` has them.
template <u32 DOWN, u32 ACROSS, bool LEFT_SIGNED, bool RIGHT_SIGNED>
struct DotProducts {
  u32 sums[DOWN][ACROSS][4] = {};

#if __CUDA_ARCH__ >= 800
  static DEVICE void multiply(u32 (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    if constexpr (LEFT_SIGNED && RIGHT_SIGNED) mma_s8(sum, a, b0, b1);
    else if constexpr (LEFT_SIGNED) mma_s8_u8(sum, a, b0, b1);
    else if constexpr (RIGHT_SIGNED) mma_u8_s8(sum, a, b0, b1);
    else mma_u8(sum, a, b0, b1);
  }

  // Takes in one stage.
  DEVICE void add(const uint4* rows, const uint4* columns) {
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      u32 a[DOWN][4], b[4];
#pragma unroll
      for (u32 i = 0; i < DOWN; i++) load_fragment<Side::Left, true>(a[i], rows, 16 * i, half);
#pragma unroll
      for (u32 j = 0; j < ACROSS; j += 2) {
        load_fragment<Side::Right, true>(b, columns, 8 * j, half);
#pragma unroll
        for (u32 i = 0; i < DOWN; i++) {
          multiply(sums[i][j], a[i], b[0], b[1]);
          multiply(sums[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }
#else
  static DEVICE void multiply(u32& sum, uint4 a, uint4 b) {
    dp4a<LEFT_SIGNED, RIGHT_SIGNED>(sum, a.x, b.x);
    dp4a<LEFT_SIGNED, RIGHT_SIGNED>(sum, a.y, b.y);
    dp4a<LEFT_SIGNED, RIGHT_SIGNED>(sum, a.z, b.z);
    dp4a<LEFT_SIGNED, RIGHT_SIGNED>(sum, a.w, b.w);
  }

  DEVICE void add(const uint4* rows, const uint4* columns) {
#pragma unroll 1
    for (u32 chunk = 0; chunk < LINE_CHUNKS; chunk++) {
      uint4 a[2 * DOWN];
#pragma unroll
      for (u32 i = 0; i < 2 * DOWN; i++) a[i] = rows[chunk_at(8 * i + lane() / 4, chunk)];
#pragma unroll
      for (u32 j = 0; j < 2 * ACROSS; j++) {
        uint4 b = columns[chunk_at(j / 2 * 8 + lane() % 4 * 2 + j % 2, chunk)];
#pragma unroll
        for (u32 i = 0; i < 2 * DOWN; i++) multiply(sums[i / 2][j / 2][i % 2 * 2 + j % 2], a[i], b);
      }
    }
  }
#endif

  // For the lane's row `i` and its column `j`.
  DEVICE int sum(u32 i, u32 j) const { return int(sums[i / 2][j / 2][i % 2 * 2 + j % 2]); }
};

// A block of WARPS warps, one below the other. Pieces of the left factor never straddle taps. The sums
// leave as S, which is I32, or F32 for bits by bits.
template <class Kind, u32 WARPS, u32 WARP_ROWS, u32 COLUMNS, class L, u32 PIECE, class R, class S, class Known, class Epilogue>
struct IntegerGemm {
  static constexpr u32 ROWS = WARPS * WARP_ROWS, STAGE_CHUNKS = (ROWS + COLUMNS) * LINE_CHUNKS, LANE_ROWS = WARP_ROWS / 8;
  // A thread moves one chunk of every STEP-th line.
  static constexpr u32 STEP = 32 * WARPS / LINE_CHUNKS;
  // Two blocks leave each thread all the registers that it can have.
  static constexpr u32 BLOCKS = 2;

  struct Args {
    const void *left, *packed;
    u32 m;
    Divisor column_tiles, row_tiles;
    PackedShape shape;
    typename Kind::Sizes sizes;
    typename Epilogue::Args epilogue;
  };

  template <class Chunk, u32 COUNT>
  static DEVICE void store(const Chunk (&chunks)[COUNT], uint4* tile) {
    uint4* own = tile + chunk_at(threadIdx.x / LINE_CHUNKS, threadIdx.x % LINE_CHUNKS);
#pragma unroll
    for (u32 i = 0; i < COUNT; i++) {
      own[i * STEP * LINE_CHUNKS] = {chunks[i].bytes(0), chunks[i].bytes(1), chunks[i].bytes(2), chunks[i].bytes(3)};
    }
  }

  static DEVICE void run(const Args& args) {
    const typename Kind::Sizes& sizes = Known::sizes(args.sizes);
    const PackedShape& shape = args.shape;
    u32 slice = blockIdx.x, first_column = args.column_tiles.split(slice) * COLUMNS, first_row = args.row_tiles.split(slice) * ROWS;
    u32 first_line = slice * shape.stages.value * shape.lines.value + first_column, group = shape.groups.split(slice);
    Part part = {group, slice};
    u32 depth = Kind::depth(sizes, part, shape.depth), line = threadIdx.x / LINE_CHUNKS, within = threadIdx.x % LINE_CHUNKS * CHUNK_CODES;

    StagedCodes<L, CHUNK_CODES, PIECE> left[ROWS / STEP];
    StagedCodes<R, CHUNK_CODES, CHUNK_CODES> right[COLUMNS / STEP];
    // Past the depth the left factor is zero, which packed bits cannot be.
    auto fetch = [&](u32 stage) {
#pragma unroll
      for (u32 piece = 0; piece < CHUNK_CODES / PIECE; piece++) {
#pragma unroll
        for (u32 i = 0; i < ROWS / STEP; i++) {
          u32 row = first_row + line + i * STEP, k = stage * STAGE_CODES + within + piece * PIECE;
          left[i].fetch(args.left, Kind::left(sizes, part, row, k), row < args.m && k < depth, sizes.fill, piece);
        }
      }
#pragma unroll
      for (u32 i = 0; i < COLUMNS / STEP; i++) {
        right[i].fetch(args.packed, {{first_line + stage * shape.lines.value + line + i * STEP, true}, within, STAGE_CODES}, true, 0, 0);
      }
    };
    DotProducts<WARP_ROWS / 16, COLUMNS / 8, FITS_I8<L>, FITS_I8<R>> products;
    fetch(0);
#pragma unroll 1
    for (u32 stage = 0; stage * STAGE_CODES < depth; stage++) {
      // Whoever fills a buffer has passed the barrier that followed its last use.
      uint4* buffer = shared<uint4>() + stage % 2 * STAGE_CHUNKS;
      store(left, buffer);
      store(right, buffer + ROWS * LINE_CHUNKS);
      __syncthreads();
      if ((stage + 1) * STAGE_CODES < depth) fetch(stage + 1);
      products.add(buffer + warp() * WARP_ROWS * LINE_CHUNKS, buffer + ROWS * LINE_CHUNKS);
    }

    u32 row = first_row + warp() * WARP_ROWS + lane() / 4;
    TileEpilogue<Epilogue, ROWS, COLUMNS> out = {args.epilogue, first_row, group * shape.n + first_column, (group + 1) * shape.n};
#pragma unroll
    for (u32 run = 0; run < COLUMNS / 32; run++) {
      typename S::Value sums[LANE_ROWS][RUN];
#pragma unroll
      for (u32 i = 0; i < LANE_ROWS * RUN; i++) sums[i / RUN][i % RUN] = products.sum(i / RUN, RUN * run + i % RUN);
      out.finish(warp(), 32 * run, sums, [&](u32 i) { return Kind::result(sizes, part, row + 8 * i, args.m); });
    }
    out.end();
  }
};
