// The four products, term by term, for any types and geometry. A thread sums one run of the result
// in `S`, which is F32, F64 or I32. They serve what no faster kernel takes.

DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
DEVICE int multiply_add(int a, int b, int c) { return a * b + c; }

struct Direct {
  // Some pairs of types would spill if the assembler chose.
  static constexpr u32 BLOCKS = 1;
};

template <class A, class B, class S>
struct DirectMatmul : Direct {
  struct Args {
    const void *a, *b;
    void* result;
    Runs runs;
    Divisor m;
    u32 n, depth, a_is_transposed, b_is_transposed;
  };

  template <class T>
  static DEVICE typename S::Value element(const void* data, bool is_transposed, u32 matrix, u32 i, u32 j, u32 rows, u32 columns) {
    return is_transposed ? load<T>(data, matrix * columns + j, i, rows) : load<T>(data, matrix * rows + i, j, columns);
  }

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    u32 matrix = row, i = args.m.split(matrix);
    typename S::Value sums[RUN] = {};
#pragma unroll 1
    for (u32 k = 0; k < args.depth; k++) {
      auto a = element<A>(args.a, args.a_is_transposed, matrix, i, k, args.m.value, args.depth);
#pragma unroll
      for (u32 j = 0; j < RUN; j++) {
        auto b = element<B>(args.b, args.b_is_transposed, matrix, k, least(column + j, args.n - 1), args.depth, args.n);
        sums[j] = multiply_add(a, b, sums[j]);
      }
    }
    store_run<S, false>(args.result, row, column, args.n, sums);
  }
};

// How the output channels of one run meet the input channels.
enum class Grouping { OneGroup, Depthwise, Any };

struct Channels {
  u32 inputs, outputs, group_inputs, group_outputs;
  Divisor by_group_inputs, by_group_outputs;
  int fill;

  // For each output of a run, input `channel` of its group, in a row that may be padding.
  template <class X, Grouping GROUPING, bool WHOLE>
  DEVICE void load_inputs(const void* x, u32 row, u32 column, u32 channel, typename X::Value (&values)[RUN]) const {
    if (row == NONE) {
#pragma unroll
      for (u32 j = 0; j < RUN; j++) values[j] = typename X::Value(fill);
    } else if constexpr (GROUPING == Grouping::Depthwise) {
      load_run<X, WHOLE>(x, row, column, inputs, values);
    } else {
#pragma unroll
      for (u32 j = 0; j < RUN; j++) {
        u32 output = GROUPING == Grouping::OneGroup ? column : least(column + j, outputs - 1);
        values[j] = load<X>(x, row, by_group_outputs.divide(output) * group_inputs + channel, inputs);
      }
    }
  }
};

template <class Sum, class A, class B>
DEVICE void accumulate(Sum (&sums)[RUN], const A (&a)[RUN], const B (&b)[RUN]) {
#pragma unroll
  for (u32 j = 0; j < RUN; j++) sums[j] = multiply_add(Sum(a[j]), Sum(b[j]), sums[j]);
}

template <class X, class W, class S, Grouping GROUPING, bool WHOLE, class Epilogue>
struct DirectConv : Direct {
  struct Args {
    const void *x, *weights;
    Runs runs;
    Channels channels;
    Window window;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    const Channels& channels = args.channels;
    Position output = args.window.output_position(row);
    typename S::Value sums[RUN] = {};
#pragma unroll 1
    for (u32 tap = 0; tap < args.window.taps; tap++) {
      u32 source = args.window.source(output, args.window.tap_position(tap));
#pragma unroll 1
      for (u32 channel = 0; channel < channels.group_inputs; channel++) {
        typename X::Value x[RUN];
        typename W::Value weights[RUN];
        channels.load_inputs<X, GROUPING, WHOLE>(args.x, source, column, channel, x);
        load_run<W, WHOLE>(args.weights, tap * channels.group_inputs + channel, column, channels.outputs, weights);
        accumulate(sums, x, weights);
      }
    }
    Epilogue::run(args.epilogue, row, column, sums);
  }
};

template <class Y, class W, class S, Grouping GROUPING, bool WHOLE>
struct DirectInputGrad : Direct {
  struct Args {
    const void *dy, *weights;
    void* dx;
    Runs runs;
    Channels channels;
    Window window;
  };

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    const Channels& channels = args.channels;
    Position input = args.window.input_position(row);
    typename S::Value sums[RUN] = {};
#pragma unroll 1
    for (u32 tap = 0; tap < args.window.taps; tap++) {
      u32 target = args.window.target(input, args.window.tap_position(tap));
      if (target == NONE) continue;
#pragma unroll 1
      for (u32 within = 0; within < channels.group_outputs; within++) {
        typename Y::Value dy[RUN];
        typename W::Value weights[RUN];
        if constexpr (GROUPING == Grouping::Depthwise) {
          load_run<Y, WHOLE>(args.dy, target, column, channels.outputs, dy);
          load_run<W, WHOLE>(args.weights, tap, column, channels.outputs, weights);
        } else {
#pragma unroll
          for (u32 j = 0; j < RUN; j++) {
            u32 group = least(column + j, channels.inputs - 1), channel = channels.by_group_inputs.split(group);
            u32 output = group * channels.group_outputs + within;
            dy[j] = load<Y>(args.dy, target, output, channels.outputs);
            weights[j] = load<W>(args.weights, tap * channels.group_inputs + channel, output, channels.outputs);
          }
        }
        accumulate(sums, dy, weights);
      }
    }
    store_run<S, WHOLE>(args.dx, row, column, channels.inputs, sums);
  }
};

// Split-K: the result has one copy of the weights for each split of the positions.
template <class X, class Y, class S, Grouping GROUPING, bool WHOLE>
struct DirectWeightGrad : Direct {
  struct Args {
    const void *x, *dy;
    void* result;
    Runs runs;
    Divisor depth;
    u32 positions, split_positions;
    Channels channels;
    Window window;
  };

  static DEVICE void run(const Args& args) {
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    const Channels& channels = args.channels;
    u32 k_split = row, tap = args.depth.split(k_split), channel = channels.by_group_inputs.split(tap);
    Position tap_position = args.window.tap_position(tap);
    u32 start = k_split * args.split_positions, end = least(args.positions, start + args.split_positions);
    typename S::Value sums[RUN] = {};
#pragma unroll 1
    for (u32 position = start; position < end; position++) {
      u32 source = args.window.source(args.window.output_position(position), tap_position);
      typename X::Value x[RUN];
      typename Y::Value dy[RUN];
      channels.load_inputs<X, GROUPING, WHOLE>(args.x, source, column, channel, x);
      load_run<Y, WHOLE>(args.dy, position, column, channels.outputs, dy);
      accumulate(sums, x, dy);
    }
    store_run<S, WHOLE>(args.result, row, column, channels.outputs, sums);
  }
};
