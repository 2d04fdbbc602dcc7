// A blur pool: a max pool of stride 1, and a strided depthwise convolution of that. The pooled image is as
// large as the input, so neither it nor its gradient is stored. Both kernels add in the order of `pool.cu`
// and `depthwise.cu`, and so have their bits.
//
// They are compiled for their sizes, and unrolled. No load has a condition, and all come before any store,
// so the compiler loads once what neighbouring windows share.

// A position in a value whose axis `i` has `length(i)` cells. Outside, its row is still one that can be loaded.
template <class Length>
DEVICE Cell clamped(const Position& position, Length length) {
  Cell cell = {position.batch, true};
#pragma unroll
  for (int i = 0; i < 3; i++) {
    cell = {cell.row * length(i) + least(position.at[i], length(i) - 1), cell.inside && position.at[i] < length(i)};
  }
  return cell;
}

template <class W>
DEVICE void add_tap(float (&sums)[RUN], const float (&x)[RUN], bool inside, const void* weights, u32 tap, u32 column, u32 channels) {
  float own[RUN];
  load_run<W, true>(weights, tap, column, channels, own);
#pragma unroll
  for (u32 j = 0; j < RUN; j++) sums[j] = fmaf(inside ? x[j] : 0.0f, own[j], sums[j]);
}

// A thread takes one run of the result. If it RECORDS the pool's winning taps, it does so for the pooled
// cells that lie from its own position times the stride on, up to the next thread's.
template <class T, class W, u32 POOL_TAPS, u32 TAPS, bool RECORDS, class Known, class Epilogue>
struct BlurPool {
  // The assembler would spill to fit more.
  static constexpr u32 BLOCKS = 1;

  struct Sizes {
    WindowOf<true> pool, blur;
    u32 channels;
  };

  struct Args {
    Runs runs;
    const void *x, *weights;
    Run<u8>* winners;
    Sizes sizes;
    typename Epilogue::Args epilogue;
  };

  static DEVICE void run(const Args& args) {
    const Sizes sizes = Known::sizes(args.sizes);
    const auto &pool = sizes.pool, &blur = sizes.blur;
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    Position output = blur.output_position(row);
    float sums[RUN] = {};
    Run<u8> winners[TAPS] = {};
#pragma unroll
    for (u32 tap = 0; tap < TAPS; tap++) {
      Position outer = blur.tap_position(tap);
      float pooled[RUN];
#pragma unroll
      for (u32 pool_tap = 0; pool_tap < POOL_TAPS; pool_tap++) {
        Position source = output, inner = pool.tap_position(pool_tap);
#pragma unroll
        for (int i = 0; i < 3; i++) source.at[i] = output.at[i] * blur.axes[i].stride.value + (outer.at[i] + inner.at[i] - blur.axes[i].before);
        float cells[RUN];
        load_run<T, true>(args.x, clamped(source, [&](int i) { return pool.axes[i].input.value; }).row, column, sizes.channels, cells);
#pragma unroll
        for (u32 j = 0; j < RUN; j++) {
          if (pool_tap == 0 || beats(cells[j], pooled[j])) pooled[j] = cells[j], winners[tap].at[j] = pool_tap;
        }
      }
      add_tap<W>(sums, pooled, blur.source_cell(output, outer).inside, args.weights, tap, column, sizes.channels);
    }
    Epilogue::run(args.epilogue, row, column, sums);

#pragma unroll
    for (u32 tap = 0; tap < (RECORDS ? TAPS : 0); tap++) {
      Position outer = blur.tap_position(tap);
      Cell cell = blur.source_cell(output, outer);
#pragma unroll
      for (int i = 0; i < 3; i++) cell.inside = cell.inside && outer.at[i] - blur.axes[i].before < blur.axes[i].stride.value;
      if (cell.inside) args.winners[(cell.row * sizes.channels + column) / RUN] = winners[tap];
    }
  }
};

// A thread takes one run of a tile of CELLS inputs. The tile is as large as the stride, so the same taps
// of the blur meet it in every thread. REACH pooled cells cover it.
template <class T, class Y, class W, u32 TAPS, u32 CELLS, u32 REACH, class Known, class Epilogue>
struct BlurPoolGrad {
  // The assembler would spill to fit more.
  static constexpr u32 BLOCKS = 1;

  struct Sizes {
    // The last two are windows with an output for each tile: over the input, and over the pooled cells.
    WindowOf<true> pool, blur, cells, reach;
    u32 channels;
  };

  struct Args {
    Runs runs;
    const void *dy, *weights;
    const Run<u8>* winners;
    Sizes sizes;
    typename Epilogue::Args epilogue;
  };

  // The gradient of the pooled cell at `place` in a tile's reach.
  static DEVICE void share(const Args& args, const Sizes& sizes, const Position& tile, const Position& place, u32 column, float (&sums)[RUN]) {
    const auto& blur = sizes.blur;
#pragma unroll
    for (u32 tap = 0; tap < TAPS; tap++) {
      Position target = tile, own = blur.tap_position(tap);
      bool meets = true;
#pragma unroll
      for (int i = 0; i < 3; i++) {
        int offset = place.at[i] - sizes.reach.axes[i].before + blur.axes[i].before - own.at[i], stride = blur.axes[i].stride.value;
        meets = meets && offset % stride == 0;
        target.at[i] += offset / stride;
      }
      if (!meets) continue;
      Cell cell = clamped(target, [&](int i) { return blur.axes[i].output.value; });
      float dy[RUN];
      load_run<Y, true>(args.dy, cell.row, column, sizes.channels, dy);
      add_tap<W>(sums, dy, cell.inside, args.weights, tap, column, sizes.channels);
    }
#pragma unroll
    for (float& sum : sums) sum = T::from(sum);
  }

  static DEVICE void run(const Args& args) {
    const Sizes sizes = Known::sizes(args.sizes);
    u32 row, column;
    if (!args.runs.locate(row, column)) return;
    Position tile = sizes.cells.output_position(row);
    float dx[CELLS][RUN] = {};
#pragma unroll
    for (u32 index = 0; index < REACH; index++) {
      Position place = sizes.reach.tap_position(index);
      Cell pooled = sizes.reach.source_cell(tile, place);
      Run<u8> winners = args.winners[((pooled.inside ? pooled.row : 0) * sizes.channels + column) / RUN];
      float shares[RUN] = {};
      share(args, sizes, tile, place, column, shares);
#pragma unroll
      for (u32 cell = 0; cell < CELLS; cell++) {
        Position own = sizes.cells.tap_position(cell);
        u32 pool_tap = 0;
        bool covers = pooled.inside;
#pragma unroll
        for (int i = 0; i < 3; i++) {
          u32 at = own.at[i] + sizes.reach.axes[i].before - place.at[i], size = sizes.pool.axes[i].size.value;
          covers = covers && at < size;
          pool_tap = pool_tap * size + at;
        }
#pragma unroll
        for (u32 j = 0; j < RUN; j++) {
          if (covers && winners.at[j] == pool_tap) dx[cell][j] += shares[j];
        }
      }
    }
#pragma unroll
    for (u32 at = 0; at < CELLS * RUN; at++) dx[at / RUN][at % RUN] = T::from(dx[at / RUN][at % RUN]);
    finish_runs<Epilogue>(args.epilogue, column, dx, [&](u32 cell) { return sizes.cells.source_cell(tile, sizes.cells.tap_position(cell)); });
  }
};
