// Implicit im2col. Each of the four products is one GEMM: result(m, n) is the sum over k of
// left(m, k) right(n, k). Each kind says where those elements lie.

// A product is one GEMM for each group of channels and each slice. Slices are the
// matrices of a batch, the splits of K, or the phases of an input gradient.
struct Part {
  u32 group, slice;
};

// An element of an operand with this many columns.
struct Place {
  Cell cell;
  u32 column, columns;
};

template <bool FIXED>
struct ConvSizes {
  WindowOf<FIXED> window;
  DivisorOf<FIXED> group_inputs, group_outputs;
  u32 inputs, outputs;
  // The padding's value, in two's complement.
  u32 fill;

  DEVICE Place patch(Part part, u32 position, u32 term) const {
    u32 channel = group_inputs.split(term);
    Cell cell = window.source_cell(window.output_position(position), window.tap_position(term));
    return {cell, part.group * group_inputs.value + channel, inputs};
  }

  DEVICE Place by_output(Part part, Cell cell, u32 output) const {
    return {cell, part.group * group_outputs.value + output, outputs};
  }
};

// Slices that are all as deep, and whose results follow each other.
struct Stacked {
  template <class Sizes>
  static DEVICE u32 depth(const Sizes&, Part, u32 deepest) { return deepest; }
  template <class Sizes>
  static DEVICE Cell result(const Sizes&, Part part, u32 m, u32 rows) { return {part.slice * rows + m, m < rows}; }
};

template <class Known>
struct Forward : Stacked {
  typedef ConvSizes<Known::FIXED> Sizes;
  static DEVICE Place left(const Sizes& sizes, Part part, u32 m, u32 k) { return sizes.patch(part, m, k); }
  static DEVICE Place right(const Sizes& sizes, Part part, u32 n, u32 k) { return sizes.by_output(part, {k, true}, n); }
};

// Along one axis, inputs that are a `period` apart form a phase. Only one tap in a period can fall
// on them, so a phase has either the `most` taps or one fewer.
// The host takes these sizes from `bitgrad_ir::Phases`.
template <bool FIXED>
struct Phases {
  DivisorOf<FIXED> period, positions, most, fewer;
};

template <class Known>
struct InputGrad {
  struct Sizes : ConvSizes<Known::FIXED> {
    Phases<Known::FIXED> phases[3];
  };

  // The slice's phase along axis `i`. Axes take their turns last first, and use up `slice`.
  struct Phase {
    u32 first_input, first_tap;
    bool has_most;

    DEVICE Phase(const Sizes& sizes, int i, u32& slice) {
      const auto& phases = sizes.phases[i];
      first_input = phases.period.split(slice);
      first_tap = phases.period.remainder(first_input + sizes.window.axes[i].before);
      has_most = first_tap + (phases.most.value - 1) * phases.period.value < sizes.window.axes[i].size.value;
    }
  };

  // A phase's last positions may lie past the input.
  static DEVICE Position input(const Sizes& sizes, Part part, u32 m) {
    Position input;
#pragma unroll
    for (int i = 2; i >= 0; i--) {
      input.at[i] = Phase(sizes, i, part.slice).first_input + sizes.phases[i].positions.split(m) * sizes.phases[i].period.value;
    }
    input.batch = m;
    return input;
  }

  static DEVICE Position tap(const Sizes& sizes, Part part, u32 index) {
    Position tap = {};
#pragma unroll
    for (int i = 2; i >= 0; i--) {
      Phase phase(sizes, i, part.slice);
      const auto& phases = sizes.phases[i];
      tap.at[i] = phase.first_tap + (phase.has_most ? phases.most.split(index) : phases.fewer.split(index)) * phases.period.value;
    }
    return tap;
  }

  static DEVICE u32 depth(const Sizes& sizes, Part part, u32) {
    u32 depth = sizes.group_outputs.value;
#pragma unroll
    for (int i = 2; i >= 0; i--) depth *= sizes.phases[i].most.value - !Phase(sizes, i, part.slice).has_most;
    return depth;
  }

  static DEVICE Place left(const Sizes& sizes, Part part, u32 m, u32 k) {
    u32 output = sizes.group_outputs.split(k);
    return sizes.by_output(part, sizes.window.target_cell(input(sizes, part, m), tap(sizes, part, k)), output);
  }

  static DEVICE Place right(const Sizes& sizes, Part part, u32 n, u32 k) {
    u32 output = sizes.group_outputs.split(k), index = 0;
    Position position = tap(sizes, part, k);
#pragma unroll
    for (int i = 0; i < 3; i++) index = index * sizes.window.axes[i].size.value + position.at[i];
    return sizes.by_output(part, {index * sizes.group_inputs.value + n, true}, output);
  }

  static DEVICE Cell result(const Sizes& sizes, Part part, u32 m, u32 rows) {
    Position position = input(sizes, part, m);
    Cell cell = {position.batch, m < rows};
#pragma unroll
    for (int i = 0; i < 3; i++) {
      u32 length = sizes.window.axes[i].input.value;
      cell = {cell.row * length + position.at[i], cell.inside && position.at[i] < length};
    }
    return cell;
  }
};

template <class Known>
struct WeightGrad : Stacked {
  typedef ConvSizes<Known::FIXED> Sizes;
  static DEVICE Place left(const Sizes& sizes, Part part, u32 m, u32 k) { return sizes.patch(part, k, m); }
  static DEVICE Place right(const Sizes& sizes, Part part, u32 n, u32 k) { return sizes.by_output(part, {k, true}, n); }
};

// LEFT and RIGHT say whether a factor's neighbours in memory are neighbours in k.
template <bool LEFT, bool RIGHT>
struct Matmul : Stacked {
  struct Sizes {
    u32 m, n, depth, fill;
  };

  static DEVICE Place place(bool along_depth, u32 slice, u32 outer, u32 outers, u32 k, u32 depth) {
    return along_depth ? Place{{slice * outers + outer, true}, k, depth} : Place{{slice * depth + k, true}, outer, outers};
  }
  static DEVICE Place left(const Sizes& sizes, Part part, u32 m, u32 k) { return place(LEFT, part.slice, m, sizes.m, k, sizes.depth); }
  static DEVICE Place right(const Sizes& sizes, Part part, u32 n, u32 k) { return place(RIGHT, part.slice, n, sizes.n, k, sizes.depth); }
};
