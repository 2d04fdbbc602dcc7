// Attention with an online softmax, and its gradient. A warp owns one row of a result, and meets its
// counterparts 32 at a time: each lane finds the weight of one, and then adds up a share of the
// columns. No more scores than that exist, and no two warps add to one element.

constexpr u32 WARP = 32;

DEVICE float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
DEVICE double multiply_add(double a, double b, double sum) { return fma(a, b, sum); }

struct AttentionSizes {
  Divisor queries, keys, heads, groups, heads_per_group;
  u32 rows, key_count, key_width, value_width, causal, mask_steps[3];

  // One past the last key that a query sees, not counting the cache.
  DEVICE u32 end(u32 query) const { return causal ? least(key_count, query + 1) : key_count; }

  DEVICE bool is_masked(const void* mask, u32 sequence, u32 head, u32 query, u32 key) const {
    u32 row = sequence * mask_steps[0] + head * mask_steps[1] + query * mask_steps[2];
    return mask != nullptr && load<Bool>(mask, row, key, key_count) == 0.0f;
  }
};

template <class X>
DEVICE X dot(const X* a, const X* b, u32 length) {
  X sum = 0;
  for (u32 at = 0; at < length; at++) sum = multiply_add(a[at], b[at], sum);
  return sum;
}

// Multiplies a row by `decay`, and adds `source(j)` times the `factor` of lane `j`, for `count` lanes.
template <class X, class Source>
DEVICE void add_rows(X* row, u32 width, X decay, X factor, u32 count, Source source) {
  u32 lane = threadIdx.x % WARP;
  X* factors = shared<X>() + (threadIdx.x - lane);
  factors[lane] = factor;
  __syncwarp();
  for (u32 column = lane; column < width; column += WARP) {
    X sum = 0;
#pragma unroll 4
    for (u32 j = 0; j < count; j++) sum = multiply_add(factors[j], source(j)[column], sum);
    row[column] = row[column] * decay + sum;
  }
  __syncwarp();
}

template <class X>
DEVICE void clear_row(X* row, u32 width) {
  for (u32 column = threadIdx.x % WARP; column < width; column += WARP) row[column] = 0;
}

DEVICE u32 warp_in_grid() { return blockIdx.x * (blockDim.x / WARP) + threadIdx.x / WARP; }

template <class X>
struct Attention {
  struct Args {
    const X *q, *k, *v;
    const void* mask;
    const X *past_k, *past_v;
    const u32* length;
    X *result, *statistics;
    AttentionSizes sizes;
    u32 capacity;
  };

  static DEVICE void run(const Args& args) {
    const AttentionSizes& sizes = args.sizes;
    u32 row = warp_in_grid(), lane = threadIdx.x % WARP, sequence = row;
    if (row >= sizes.rows) return;
    u32 head = sizes.heads.split(sequence), query = sizes.queries.split(sequence);
    u32 group = sizes.heads_per_group.divide(head);
    // Another launch reports a length that is out of range.
    u32 past = args.length != nullptr ? least(*args.length, args.capacity) : 0, end = past + sizes.end(query);
    auto of_key = [&](const X* cached, const X* own, u32 width, u32 key) {
      u32 position = key < past ? sequence * args.capacity + key : sequence * sizes.key_count + (key - past);
      return (key < past ? cached : own) + (position * sizes.groups.value + group) * width;
    };

    const X UNSEEN = -__uint_as_float(0x7F800000u);
    X* result = args.result + row * sizes.value_width;
    X peak = UNSEEN, offset = 0, total = 0;
    clear_row(result, sizes.value_width);
    for (u32 first = 0; first < end; first += WARP) {
      u32 key = first + lane;
      X score = UNSEEN;
      if (key < end && !sizes.is_masked(args.mask, sequence, head, query, key)) {
        score = dot(args.q + row * sizes.key_width, of_key(args.past_k, args.k, sizes.key_width, key), sizes.key_width);
      }
      X highest = score > peak ? score : peak;
      for (u32 apart = WARP / 2; apart > 0; apart /= 2) {
        X other = __shfl_xor_sync(ALL_LANES, highest, apart);
        highest = other > highest ? other : highest;
      }
      offset = highest == UNSEEN ? X(0) : highest;
      X decay = op::Exp(peak - offset), weight = op::Exp(score - offset);
      peak = highest;
      total = total * decay + weight;
      add_rows(result, sizes.value_width, decay, weight, least(WARP, end - first),
               [&](u32 j) { return of_key(args.past_v, args.v, sizes.value_width, first + j); });
    }

    for (u32 apart = WARP / 2; apart > 0; apart /= 2) total += __shfl_xor_sync(ALL_LANES, total, apart);
    for (u32 column = lane; column < sizes.value_width && total != 0; column += WARP) result[column] /= total;
    if (lane == 0) {
      args.statistics[2 * row] = offset;
      args.statistics[2 * row + 1] = total;
    }
  }
};

// With `OF_KEYS` a warp owns a key and its value, and otherwise a query.
template <class X, bool OF_KEYS>
struct AttentionGrad {
  struct Args {
    const X *q, *k, *v, *dy, *statistics, *expected;
    const void* mask;
    X *gradient, *value_gradient;
    AttentionSizes sizes;
  };

  // The weight of a row of the keys for a row of the queries, and the gradient of its score.
  static DEVICE void meet(const Args& args, u32 query, u32 key, X& weight, X& d_score) {
    u32 key_width = args.sizes.key_width, value_width = args.sizes.value_width;
    X score = dot(args.q + query * key_width, args.k + key * key_width, key_width);
    X total = args.statistics[2 * query + 1];
    weight = total == 0 ? X(0) : op::Exp(score - args.statistics[2 * query]) / total;
    d_score = weight * (dot(args.dy + query * value_width, args.v + key * value_width, value_width) - args.expected[query]);
  }

  static DEVICE void run(const Args& args) {
    const AttentionSizes& sizes = args.sizes;
    u32 row = warp_in_grid(), lane = threadIdx.x % WARP, sequence = row;
    if (row >= sizes.rows) return;
    X* gradient = args.gradient + row * sizes.key_width;
    clear_row(gradient, sizes.key_width);

    if constexpr (OF_KEYS) {
      u32 group = sizes.groups.split(sequence), key = sizes.keys.split(sequence), queries = sizes.queries.value;
      X* value_gradient = args.value_gradient + row * sizes.value_width;
      clear_row(value_gradient, sizes.value_width);
      for (u32 head = group * sizes.heads_per_group.value; head < (group + 1) * sizes.heads_per_group.value; head++) {
        auto of_query = [&](u32 query) { return (sequence * queries + query) * sizes.heads.value + head; };
        for (u32 first = sizes.causal ? key : 0; first < queries; first += WARP) {
          u32 query = first + lane, count = least(WARP, queries - first);
          X weight = 0, d_score = 0;
          if (lane < count && !sizes.is_masked(args.mask, sequence, head, query, key)) meet(args, of_query(query), row, weight, d_score);
          add_rows(gradient, sizes.key_width, X(1), d_score, count, [&](u32 j) { return args.q + of_query(first + j) * sizes.key_width; });
          add_rows(value_gradient, sizes.value_width, X(1), weight, count, [&](u32 j) { return args.dy + of_query(first + j) * sizes.value_width; });
        }
      }
    } else {
      u32 head = sizes.heads.split(sequence), query = sizes.queries.split(sequence), end = sizes.end(query);
      u32 group = sizes.heads_per_group.divide(head);
      auto of_key = [&](u32 key) { return (sequence * sizes.key_count + key) * sizes.groups.value + group; };
      for (u32 first = 0; first < end; first += WARP) {
        u32 key = first + lane, count = least(WARP, end - first);
        X weight = 0, d_score = 0;
        if (lane < count && !sizes.is_masked(args.mask, sequence, head, query, key)) meet(args, row, of_key(key), weight, d_score);
        add_rows(gradient, sizes.key_width, X(1), d_score, count, [&](u32 j) { return args.k + of_key(first + j) * sizes.key_width; });
      }
    }
  }
};
