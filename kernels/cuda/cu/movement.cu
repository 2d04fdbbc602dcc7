// Ops that move elements about. Each is a `Rule` that fetches one element of the result.

struct alignas(16) Chunk {
  u32 words[4];
};

// Whole units of memory, by their row-major index.
template <class Unit>
struct Units {
  typedef Unit Value;
  const Unit* data;
  Divisor columns;

  DEVICE Unit operator[](u32 index) const { return data[index]; }

  template <class Fetch>
  static DEVICE void fill(void* result, u32 unit, const Divisor&, u32, Fetch fetch) {
    static_cast<Unit*>(result)[unit] = fetch(unit);
  }
};

// Elements of less than a byte, by their row-major index. A thread fills one word.
template <u32 BITS>
struct Packed {
  static constexpr u32 PER_WORD = 32 / BITS;
  typedef u32 Value;
  const u32* data;
  Divisor columns;

  DEVICE u32 operator[](u32 row) const {
    u32 column = columns.split(row);
    u32 word = data[row * ((columns.value + PER_WORD - 1) / PER_WORD) + column / PER_WORD];
    return word >> column % PER_WORD * BITS & ((1 << BITS) - 1);
  }

  template <class Fetch>
  static DEVICE void fill(void* result, u32 unit, const Divisor& row_words, u32 columns, Fetch fetch) {
    u32 row = unit, first = row_words.split(row) * PER_WORD, word = 0;
#pragma unroll 1
    for (u32 at = 0; at < least(PER_WORD, columns - first); at++) word |= fetch(row * columns + first + at) << at * BITS;
    static_cast<u32*>(result)[unit] = word;
  }
};

template <class Array, class Rule>
struct Move {
  struct Args {
    void* result;
    u32 units, columns;
    Divisor row_words;
    Rule rule;
  };

  static DEVICE void run(const Args& args) {
    u32 unit = thread_in_grid();
    if (unit >= args.units) return;
    Array::fill(args.result, unit, args.row_words, args.columns, [&](u32 index) { return args.rule.fetch(index); });
  }
};

// Reshape, permute and slice. The axes come last first.
template <class Array>
struct Strided {
  Array x;
  u32 start, rank;
  struct {
    Divisor size;
    u32 stride;
  } axes[9];

  DEVICE typename Array::Value fetch(u32 index) const {
    u32 source = start;
#pragma unroll 1
    for (u32 axis = 0; axis < rank; axis++) source += axes[axis].size.split(index) * axes[axis].stride;
    return x[source];
  }
};

// A result seen as `[outer, size, inner]`.
struct AlongAxis {
  Divisor size, inner;

  // Leaves the outer position in `index`.
  DEVICE u32 split(u32& index, u32& within) const {
    within = inner.split(index);
    return size.split(index);
  }
};

template <class Array>
struct Pad {
  Array x, scalar;
  AlongAxis along;
  u32 start, length;
  Divisor step;

  DEVICE typename Array::Value fetch(u32 outer) const {
    u32 within, at = along.split(outer, within), source = at - start;
    bool inside = at >= start && step.split(source) == 0 && source < length;
    return inside ? x[(outer * length + source) * along.inner.value + within] : scalar[0];
  }
};

template <class Array>
struct Concat {
  struct {
    Array x;
    u32 length;
  } parts[32];
  AlongAxis along;

  DEVICE typename Array::Value fetch(u32 outer) const {
    u32 within, at = along.split(outer, within), part = 0;
#pragma unroll 1
    while (at >= parts[part].length) at -= parts[part++].length;
    return parts[part].x[(outer * parts[part].length + at) * along.inner.value + within];
  }
};

// An index out of range gives zero here, and `CheckIndices` reports it.
template <class Array>
struct Gather {
  Array x;
  const u32* indices;
  AlongAxis along;
  Divisor outer_per_batch;
  u32 size;

  DEVICE typename Array::Value fetch(u32 outer) const {
    u32 within, pick = along.split(outer, within);
    u32 picked = indices[outer_per_batch.divide(outer) * along.size.value + pick];
    return picked < size ? x[(outer * size + picked) * along.inner.value + within] : typename Array::Value{};
  }
};

// The picks of each list of `count` indices, in some order. Null stands for their own.
struct Picks {
  const u32 *indices, *order;
  Divisor count;

  DEVICE u32 pick(u32 list, u32 at) const { return order ? order[list * count.value + at] : at; }
  DEVICE u32 index(u32 list, u32 at) const { return indices[list * count.value + pick(list, at)]; }

  // In a sorted range, the first place whose index is `bound` or more.
  DEVICE u32 search(u32 list, u32 start, u32 end, u64 bound) const {
    while (start < end) {
      u32 middle = (start + end) / 2;
      if (index(list, middle) < bound) start = middle + 1;
      else end = middle;
    }
    return start;
  }
};

// One pass of a stable merge sort by index: pairs of sorted stretches of `width` picks become one.
struct MergePicks {
  struct Args {
    u32* merged;
    u32 total, width;
    Picks picks;
  };

  static DEVICE void run(const Args& args) {
    u32 list = thread_in_grid(), count = args.picks.count.value;
    if (list >= args.total) return;
    u32 at = args.picks.count.split(list), own = at & -args.width, other = own ^ args.width;
    // The earlier stretch wins ties.
    u64 bound = u64(args.picks.index(list, at)) + (other < own);
    u32 ahead = args.picks.search(list, other, least(count, other + args.width), bound) - other;
    args.merged[list * count + least(own, other) + (at - own) + ahead] = args.picks.pick(list, at);
  }
};

// Each element finds its own updates among the sorted picks, which keeps their order without atomics.
template <class Array, class Sum>
struct ScatterAdd {
  Array updates;
  AlongAxis along;
  Divisor outer_per_batch;
  Picks picks;

  DEVICE typename Array::Value fetch(u32 outer) const {
    u32 within, index = along.split(outer, within), list = outer_per_batch.divide(outer), count = picks.count.value;
    Sum sum = 0;
    for (u32 at = picks.search(list, 0, count, index); at < count && picks.index(list, at) == index; at++) {
      sum = add(sum, Sum(updates[(outer * count + picks.pick(list, at)) * along.inner.value + within]));
    }
    return typename Array::Value(sum);
  }
};

// One block finds the first index out of range, and reports it under `code`.
struct CheckIndices {
  struct Args {
    const u32* indices;
    u32* fault;
    u32 count, size, code;
  };

  static DEVICE void run(const Args& args) {
    u32 first = NONE;
    for (u32 position = threadIdx.x; position < args.count; position += blockDim.x) {
      if (args.indices[position] >= args.size) first = least(first, position);
    }
    u32* all = shared<u32>();
    for (u32 half = blockDim.x / 2; half > 0; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) all[threadIdx.x] = first;
      __syncthreads();
      if (threadIdx.x < half) first = least(first, all[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) {
      args.fault[0] = first != NONE ? args.code : 0;
      args.fault[1] = first != NONE ? args.indices[first] : 0;
      args.fault[2] = args.size;
    }
  }
};
