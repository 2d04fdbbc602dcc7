// Runs a generated `Program` on every run of a matrix.

template <class Program, u32 LEAST>
struct Map {
  static constexpr u32 BLOCKS = LEAST;

  struct Args {
    Runs runs;
    typename Program::Args program;
  };

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (args.runs.locate(row, column)) Program::run(args.program, row, column);
  }
};

// A block takes a slab of rows and a tile of columns, and leaves one row of each sum.
template <class Program>
struct MapWithSums {
  struct Args {
    u32 rows, slab_rows;
    Divisor tiles;
    // The runs in a tile, and the rows that a block takes at once.
    Divisor width;
    u32 height;
    typename Program::Args program;
  };

  static DEVICE void run(const Args& args) {
    u32 slab = blockIdx.x, tile = args.tiles.split(slab);
    u32 y = threadIdx.x, x = args.width.split(y);
    u32 columns = args.program.columns, tile_columns = args.width.value * RUN;
    u32 column = tile * tile_columns + x * RUN;
    u32 end = least(args.rows, (slab + 1) * args.slab_rows);

    typename Program::Sums sums = {};
    if (y < args.height && column < columns) {
#pragma unroll 1
      for (u32 row = slab * args.slab_rows + y; row < end; row += args.height) {
        Program::run(args.program, row, column, sums);
      }
    }
    Program::for_each_sum(args.program, sums, [&](void* result, auto& own) {
      gather(args, own, result, slab, tile * tile_columns);
    });
  }

  // Adds the threads' sums in the order of their rows.
  template <class X>
  static DEVICE void gather(const Args& args, const X (&own)[RUN], void* result, u32 slab, u32 first) {
    X* all = shared<X>();
    u32 columns = args.program.columns, tile_columns = args.width.value * RUN;
#pragma unroll
    for (u32 j = 0; j < RUN; j++) all[threadIdx.x * RUN + j] = own[j];
    __syncthreads();
    if (threadIdx.x < tile_columns && first + threadIdx.x < columns) {
      X sum = 0;
#pragma unroll 4
      for (u32 y = 0; y < args.height; y++) sum += all[y * tile_columns + threadIdx.x];
      static_cast<X*>(result)[slab * columns + first + threadIdx.x] = sum;
    }
    __syncthreads();
  }
};
