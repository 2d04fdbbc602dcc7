// What a scan needs around its body's kernels. The position lies on the device, so that every step
// makes the same launches.

// Sets the position, and clears the scan's fault if it has one.
struct BeginScan {
  struct Args {
    u32* position;
    u32* fault;
    u32 first;
  };

  static DEVICE void run(const Args& args) {
    if (thread_in_grid() == 0) *args.position = args.first;
    if (thread_in_grid() < 3 && args.fault) args.fault[thread_in_grid()] = 0;
  }
};

// The stride is 1, or wraps around as -1 does.
struct AdvanceScan {
  struct Args {
    u32* position;
    u32 stride;
  };

  static DEVICE void run(const Args& args) {
    if (thread_in_grid() == 0) *args.position += args.stride;
  }
};

// Makes a step's fault the scan's, unless that has an earlier one.
struct KeepFault {
  struct Args {
    const u32* own;
    u32* first;
  };

  static DEVICE void run(const Args& args) {
    if (thread_in_grid() != 0 || args.first[0] != 0) return;
    for (u32 word = 0; word < 3; word++) args.first[word] = args.own[word];
  }
};

// Copies one step's value out of a sequence, or into a stack. Without a position it is a plain copy.
template <class Unit, bool STACKS>
struct CopyStep {
  struct Args {
    const Unit* from;
    Unit* to;
    const u32* position;
    u32 units, length;
    Divisor width;
  };

  static DEVICE void run(const Args& args) {
    u32 own = thread_in_grid(), row = own;
    if (own >= args.units) return;
    u32 offset = args.width.split(row), position = args.position ? *args.position : 0;
    u64 in_sequence = (u64(row) * args.length + position) * args.width.value + offset;
    if (STACKS) {
      args.to[in_sequence] = args.from[own];
    } else {
      args.to[own] = args.from[in_sequence];
    }
  }
};
