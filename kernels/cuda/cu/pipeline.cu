// The main loop of `gemm.cu` for factors that can be copied as they lie in memory. `cp.async` takes them
// into a ring of stages in shared memory, so they need no registers on the way.

// A factor of halves, whose runs are whole. A thread copies a chunk of every 32nd line. IN_TAP promises
// that the terms of a stage are neighbours in memory.
template <class H, bool ALONG, u32 OUTERS, bool IN_TAP>
struct Halves {
  typedef H Element;
  static constexpr bool ALONG_DEPTH = ALONG;
  static constexpr u32 SIZE = OUTERS, STEP_CHUNKS = SIZE * LINE_CHUNKS;

  template <u32 STEPS, class Locate>
  static DEVICE void copy(const Panel<Locate>& panel, uint4* tile, u32 start, u32 end) {
    u32 line = threadIdx.x / LINE_CHUNKS, chunk = threadIdx.x % LINE_CHUNKS;
    uint4* own = tile + chunk_at(line, chunk);
#pragma unroll
    for (u32 i = 0; i < SIZE; i += 32) {
      // Past the edge it takes the last row or run again, whose sums nothing stores.
      u32 outer = least(panel.first + i + (ALONG ? line : chunk * RUN), panel.outers - (ALONG ? 1 : RUN));
#pragma unroll
      for (u32 step = 0; step < STEPS; step++) {
        u32 k = IN_TAP ? start : start + step * STEP_DEPTH + (ALONG ? chunk * RUN : line);
        Place place = panel.locate(outer, k);
        bool present = place.cell.inside && (IN_TAP || k < end);
        u32 index = present ? place.cell.row * place.columns + place.column + (IN_TAP ? chunk * RUN : 0) : 0;
        const u16* from = static_cast<const u16*>(panel.data) + index + (IN_TAP ? step * STEP_DEPTH : 0);
        copy_async<16>(own + (step * STEP_CHUNKS + i * LINE_CHUNKS), from, present);
      }
    }
  }
};

// The left factor of a weight gradient, as bits whose words are whole. A step has a chunk of 128 signs
// for each term, and a thread copies one word. A second chunk has, for each 16 signs, the half that a
// clear bit stands for: 1 in the image, and the fill in the padding.
template <class H>
struct Signs {
  typedef H Element;
  static constexpr u32 SIZE = 128, STEP_CHUNKS = 2 * STEP_DEPTH;

  template <u32 STEPS, class Locate>
  static DEVICE void copy(const Panel<Locate>& panel, uint4* tile, u32 start, u32 end) {
    constexpr u32 ONES = SAME<H, F16> ? 0x3C003C00 : 0x3F803F80;
    u32 fills = panel.fill == 0 ? 0 : panel.fill > 0 ? ONES : ONES | 0x80008000;
    u32 outer = least(panel.first + threadIdx.x % 4 * 32, panel.outers - 32);
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      u32 k = start + step * STEP_DEPTH + threadIdx.x / 4;
      Place place = panel.locate(outer, k);
      bool present = place.cell.inside && k < end;
      u32* own = reinterpret_cast<u32*>(tile + step * STEP_CHUNKS) + threadIdx.x;
      u32 word = present ? place.cell.row * (place.columns / 32) + place.column / 32 : 0;
      copy_async<4>(own, static_cast<const u32*>(panel.data) + word, present);
      own[TILE_THREADS] = present ? ONES : fills;
    }
  }
};

// Transposed as if they were halves, the signs give each lane 16 rows, for the very terms that
// `mma.sync` wants of it. A shift and a mask then make a pair of halves.
template <class H>
struct Fragments<Side::Left, Signs<H>> {
  u32 signs[4], clear[4];

  DEVICE Fragments(const uint4* tile, u32 first) {
    load_matrices<true>(signs, tile + lane());
    load_matrices<true>(clear, tile + STEP_DEPTH + lane());
#pragma unroll
    for (u32& word : signs) word >>= first / 8;
  }

  DEVICE void load(u32 (&limbs)[1][4], u32 outer, u32 half) const {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      u32 terms = 2 * half + i / 2, bit = outer / 8 + i % 2;
      limbs[0][i] = (signs[terms] << (15 - bit) & 0x80008000) | clear[terms];
    }
  }

  static DEVICE u32 row(u32 outer) { return outer % 8 * 16 + outer / 8; }
};

// A stage is STEPS steps, and has one barrier. The ring holds STAGES of them.
template <class Left, class Right, u32 STEPS, u32 STAGES>
struct Pipeline {
  typedef TensorCore<Left, Right> Sums;
  static constexpr u32 ROWS = Left::SIZE, COLUMNS = Right::SIZE, DEPTH = STEPS * STEP_DEPTH, AHEAD = (STAGES - 1) * DEPTH;
  static constexpr u32 LEFT_CHUNKS = STEPS * Left::STEP_CHUNKS, STAGE_CHUNKS = LEFT_CHUNKS + STEPS * Right::STEP_CHUNKS;

  template <class Rows, class Columns>
  static DEVICE void run(Sums& core, const Rows& rows, const Columns& columns, u32 start, u32 end) {
    u32 buffer = 0;
    // Starts the copies of the stage at `k`, and moves on to the ring's oldest buffer.
    auto copy = [&](u32 k) {
      if (k < end) {
        Left::template copy<STEPS>(rows, shared<uint4>() + buffer, k, end);
        Right::template copy<STEPS>(columns, shared<uint4>() + buffer + LEFT_CHUNKS, k, end);
      }
      commit_copies();
      buffer = buffer == (STAGES - 1) * STAGE_CHUNKS ? 0 : buffer + STAGE_CHUNKS;
    };
#pragma unroll 1
    for (u32 k = start; k < start + AHEAD; k += DEPTH) copy(k);
#pragma unroll 1
    for (u32 k = start; k < end; k += DEPTH) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // The oldest stage has arrived for all, and all are done with the one before it.
      copy(k + AHEAD);
      const uint4* oldest = shared<uint4>() + buffer;
#pragma unroll
      for (u32 step = 0; step < STEPS; step++) {
        core.multiply(oldest + step * Left::STEP_CHUNKS, oldest + LEFT_CHUNKS + step * Right::STEP_CHUNKS);
      }
    }
  }
};
