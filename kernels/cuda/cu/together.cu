// Several small kernels in one launch. Member `blockIdx.z` runs, in those blocks that its own grid has.

template <class Kernel>
struct Member {
  u32 blocks[2];
  typename Kernel::Args args;

  DEVICE void run() const {
    if (blockIdx.x < blocks[0] && blockIdx.y < blocks[1]) Kernel::run(args);
  }
};
