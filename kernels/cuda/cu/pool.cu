// Pooling and its gradient. A thread takes one run of channels. `Tap` is the type that records
// which tap won; a template's `TAPS` says whether there is such a record. `Sum` is what the
// terms are added in.

template <class T, class Sum, class Tap, bool AVERAGE, bool TAPS, bool WHOLE>
struct Pool {
  typedef typename T::Value X;

  struct Args {
    const void* x;
    void *pooled, *taps;
    Runs runs;
    u32 channels;
    Window window;
  };

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    Position output = args.window.output_position(row);
    X pooled[RUN] = {};
    Sum sums[RUN] = {};
    typename Tap::Value winners[RUN] = {};
    u32 count = 0;
#pragma unroll 1
    for (u32 tap = 0; tap < args.window.taps; tap++) {
      u32 source = args.window.source(output, args.window.tap_position(tap));
      if (source == NONE) continue;
      X cells[RUN];
      load_run<T, WHOLE>(args.x, source, column, args.channels, cells);
#pragma unroll
      for (u32 j = 0; j < RUN; j++) {
        if (AVERAGE) {
          sums[j] += cells[j];
        } else if (count == 0 || beats(cells[j], pooled[j])) {
          pooled[j] = cells[j];
          winners[j] = typename Tap::Value(tap);
        }
      }
      count++;
    }
    if (AVERAGE) {
#pragma unroll
      for (u32 j = 0; j < RUN; j++) pooled[j] = X(sums[j] / Sum(count));
    }
    store_run<T, WHOLE>(args.pooled, row, column, args.channels, pooled);
    if (TAPS) store_run<Tap, WHOLE>(args.taps, row, column, args.channels, winners);
  }
};

template <class T, class Sum, class Tap, bool TAPS, bool WHOLE>
struct PoolGrad {
  typedef typename T::Value X;
  // Double sums would spill if the assembler chose.
  static constexpr u32 BLOCKS = sizeof(Sum) == sizeof(double) ? 1 : 0;

  struct Args {
    const void *dy, *taps;
    void* dx;
    Runs runs;
    u32 channels;
    Window window;
  };

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    Position input = args.window.input_position(row);
    Sum sums[RUN] = {};
    // The last tap belongs to the first window.
#pragma unroll 1
    for (u32 tap = args.window.taps; tap-- > 0;) {
      u32 target = args.window.target(input, args.window.tap_position(tap));
      if (target == NONE) continue;
      X shares[RUN];
      load_run<T, WHOLE>(args.dy, target, column, args.channels, shares);
      if (TAPS) {
        typename Tap::Value winners[RUN];
        load_run<Tap, WHOLE>(args.taps, target, column, args.channels, winners);
#pragma unroll
        for (u32 j = 0; j < RUN; j++) {
          if (winners[j] == typename Tap::Value(tap)) sums[j] += shares[j];
        }
      } else {
        X count = X(args.window.cells(args.window.output_position(target)));
#pragma unroll
        for (u32 j = 0; j < RUN; j++) sums[j] += shares[j] / count;
      }
    }
    X dx[RUN];
#pragma unroll
    for (u32 j = 0; j < RUN; j++) dx[j] = X(sums[j]);
    store_run<T, WHOLE>(args.dx, row, column, args.channels, dx);
  }
};
