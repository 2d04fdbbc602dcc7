// The mean of each row, and then the root of its variance plus epsilon. A few threads share a row:
// they take every `lanes`-th term, and are then combined as a tree.

template <class T>
struct Moments {
  typedef typename T::Value X;

  struct Args {
    const X* x;
    const X* epsilon;
    X* result;
    u32 rows, length;
    // Both are powers of two, and their product is the size of the block.
    Divisor lanes, rows_per_block;
  };

  // Gives every thread of a row the sum of theirs.
  static DEVICE double total(double own, u32 lane, u32 lanes) {
    double* all = shared<double>();
    all[threadIdx.x] = own;
    __syncthreads();
    for (u32 half = lanes / 2; half > 0; half /= 2) {
      if (lane < half) all[threadIdx.x] += all[threadIdx.x + half];
      __syncthreads();
    }
    double sum = all[threadIdx.x - lane];
    __syncthreads();
    return sum;
  }

  static DEVICE void run(const Args& args) {
    u32 slot = threadIdx.x, lane = args.lanes.split(slot), lanes = args.lanes.value;
    u32 row = blockIdx.x * args.rows_per_block.value + slot;
    u32 end = row < args.rows ? args.length : 0, start = row * args.length;

    double sum = 0.0, squares = 0.0;
    for (u32 at = lane; at < end; at += lanes) sum += double(args.x[start + at]);
    double mean = total(sum, lane, lanes) / double(args.length);
    for (u32 at = lane; at < end; at += lanes) {
      double distance = double(args.x[start + at]) - mean;
      squares += distance * distance;
    }
    double variance = total(squares, lane, lanes) / double(args.length);
    if (lane == 0 && row < args.rows) {
      args.result[2 * row] = X(mean);
      args.result[2 * row + 1] = X(sqrt(variance + double(*args.epsilon)));
    }
  }
};
