// Depthwise products, on whole runs of channels. They are bound by memory, so each thread keeps
// several loads in flight, and uses what it loads more than once.

template <class A, class B>
DEVICE void accumulate(float (&sums)[RUN], const A& a, const B& b) {
#pragma unroll
  for (u32 j = 0; j < RUN; j++) sums[j] = fmaf(a.value(j), b.value(j), sums[j]);
}

template <class A, class B>
DEVICE void accumulate(int (&sums)[RUN], const A& a, const B& b) {
#pragma unroll
  for (u32 j = 0; j < RUN; j++) sums[j] += a.code(j) * b.code(j);
}

// `Forward` or `InputGrad`. A thread takes one run of ROWS rows of slice `blockIdx.y`. `Layout` is `Runs`,
// where those are neighbours, or `Bands` for an epilogue with column sums.
template <class Kind, u32 ROWS, class X, class W, class S, class Layout, class Known, class Epilogue>
struct Depthwise {
  struct Args {
    Layout layout;
    const void *x, *weights;
    u32 rows;
    typename Kind::Sizes sizes;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    if constexpr (HAS_SUMS<Epilogue>) {
      args.layout.template sum<Epilogue>(args.epilogue, [&](u32 first, u32 column, auto& totals) { strip<8>(args, first, column, totals); });
    } else {
      u32 index, column;
      if (args.layout.locate(index, column)) strip<1>(args, index * ROWS, column);
    }
  }

  template <u32 STEP, class... Totals>
  static DEVICE void strip(const Args& args, u32 first, u32 column, Totals&... totals) {
    const auto& sizes = Known::sizes(args.sizes);
    Part part = {column, blockIdx.y};
    typename S::Value sums[ROWS][RUN] = {};
#pragma unroll(Known::FIXED ? 3 : 1)
    for (u32 tap = 0; tap < Kind::depth(sizes, part, sizes.window.taps); tap++) {
      Staged<W, true> weights;
      Staged<X, true> x[ROWS];
      weights.fetch(args.weights, Kind::right(sizes, part, 0, tap), true, 0, 0);
#pragma unroll
      for (u32 i = 0; i < ROWS; i++) {
        u32 row = first + i * STEP;
        x[i].fetch(args.x, Kind::left(sizes, part, row, tap), row < args.rows, sizes.fill, 0);
      }
#pragma unroll
      for (u32 i = 0; i < ROWS; i++) accumulate(sums[i], x[i], weights);
    }
    finish_runs<Epilogue>(args.epilogue, column, sums, [&](u32 i) { return Kind::result(sizes, part, first + i * STEP, args.rows); }, totals...);
  }
};

// A thread sums one run of TAPS taps over a split of K: one in so many positions. The result has one
// copy of the weights for each split.
template <u32 TAPS, class X, class Y, class Known>
struct DepthwiseWeightGrad {
  struct Args {
    const void *x, *dy;
    void* result;
    Runs runs;
    u32 positions;
    ConvSizes<Known::FIXED> sizes;
  };

  static DEVICE void run(const Args& args) {
    const auto& sizes = Known::sizes(args.sizes);
    u32 k_split, column, taps = sizes.window.taps, first = taps <= TAPS ? 0 : blockIdx.y * TAPS;
    if (!args.runs.locate(k_split, column)) return;
    float sums[TAPS][RUN] = {};
#pragma unroll 1
    for (u32 position = k_split; position < args.positions; position += args.runs.rows) {
      Staged<Y, true> dy;
      Staged<X, true> x[TAPS];
      dy.fetch(args.dy, {{position, true}, column, sizes.outputs}, true, 0, 0);
#pragma unroll
      for (u32 i = 0; i < TAPS; i++) {
        x[i].fetch(args.x, sizes.patch({column, 0}, position, first + i), first + i < taps, sizes.fill, 0);
      }
#pragma unroll
      for (u32 i = 0; i < TAPS; i++) accumulate(sums[i], x[i], dy);
    }
#pragma unroll
    for (u32 i = 0; i < TAPS; i++) {
      if (first + i < taps) store_run<F32, true>(args.result, k_split * taps + first + i, column, sizes.outputs, sums[i]);
    }
  }
};
