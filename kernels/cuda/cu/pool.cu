// Pooling and its gradient. A thread takes one run of channels. `Tap` is the type that records
// which tap won; a template's `TAPS` says whether there is such a record. `Sum` is what the
// terms are added in. `Layout` is `Runs`, or `Bands` for an epilogue with column sums.

template <class Program, class Visit>
DEVICE void for_each_run(const Runs& runs, const typename Program::Args&, Visit visit) {
  u32 row, column;
  if (runs.locate(row, column)) visit(row, column);
}

template <bool AVERAGE, class T, class Sum, class Tap, bool TAPS, bool WHOLE, class Layout, class Epilogue>
struct Pool {
  typedef typename T::Value X;

  struct Args {
    Layout layout;
    const void* x;
    void* taps;
    Window window;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    for_each_run<Epilogue>(args.layout, args.epilogue, [&](u32 row, u32 column, auto&... totals) { one(args, row, column, totals...); });
  }

  template <class... Totals>
  static DEVICE void one(const Args& args, u32 row, u32 column, Totals&... totals) {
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
      load_run<T, WHOLE>(args.x, source, column, args.epilogue.columns, cells);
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
      for (u32 j = 0; j < RUN; j++) pooled[j] = T::from(X(sums[j] / Sum(count)));
    }
    Epilogue::run(args.epilogue, row, column, pooled, totals...);
    if (TAPS) store_run<Tap, WHOLE>(args.taps, row, column, args.epilogue.columns, winners);
  }
};

template <class T, class Sum, class Tap, bool TAPS, bool WHOLE, class Layout, class Epilogue>
struct PoolGrad {
  typedef typename T::Value X;
  // Double sums would spill if the assembler chose.
  static constexpr u32 BLOCKS = sizeof(Sum) == sizeof(double) ? 1 : 0;

  struct Args {
    Layout layout;
    const void *dy, *taps;
    Window window;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    for_each_run<Epilogue>(args.layout, args.epilogue, [&](u32 row, u32 column, auto&... totals) { one(args, row, column, totals...); });
  }

  template <class... Totals>
  static DEVICE void one(const Args& args, u32 row, u32 column, Totals&... totals) {
    Position input = args.window.input_position(row);
    Sum sums[RUN] = {};
    // The last tap belongs to the first window.
#pragma unroll 1
    for (u32 tap = args.window.taps; tap-- > 0;) {
      u32 target = args.window.target(input, args.window.tap_position(tap));
      if (target == NONE) continue;
      X shares[RUN];
      load_run<T, WHOLE>(args.dy, target, column, args.epilogue.columns, shares);
      if (TAPS) {
        typename Tap::Value winners[RUN];
        load_run<Tap, WHOLE>(args.taps, target, column, args.epilogue.columns, winners);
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
    for (u32 j = 0; j < RUN; j++) dx[j] = T::from(X(sums[j]));
    Epilogue::run(args.epilogue, row, column, dx, totals...);
  }
};
