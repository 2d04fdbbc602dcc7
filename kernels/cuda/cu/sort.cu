// One pass of a merge sort of each row's positions. A thread takes one, and finds its place in a pair
// of sorted runs by a binary search of the other run.

template <class T>
struct Merge {
  typedef typename T::Value X;

  struct Args {
    const X* x;
    // Sorted runs of `width`. Runs of 1 are not stored.
    const u32* runs;
    // The first `kept` positions of each row.
    u32* merged;
    u32 elements, width, kept, descending;
    Divisor length;
  };

  static DEVICE void run(const Args& args) {
    u32 row = thread_in_grid();
    if (row >= args.elements) return;
    u32 place = args.length.split(row), length = args.length.value, first = row * length;
    auto position_at = [&](u32 at) { return args.width == 1 ? at : args.runs[first + at]; };
    u32 position = position_at(place), own_run = place & ~(args.width - 1), other_run = own_run ^ args.width;
    X own = args.x[first + position];

    u32 low = 0, high = other_run < length ? least(args.width, length - other_run) : 0;
    while (low < high) {
      u32 middle = (low + high) / 2;
      X other = args.x[first + position_at(other_run + middle)];
      bool greater = beats(other, own), less = beats(own, other);
      bool precedes = greater == less ? other_run < own_run : args.descending ? greater : less;
      if (precedes) low = middle + 1;
      else high = middle;
    }
    u32 target = (place & ~args.width) + low;
    if (target < args.kept) args.merged[row * args.kept + target] = position;
  }
};
