// Scatter-add without floating-point atomics. Every schedule includes this header.

// WIDTH consecutive elements of one row of a `ScatterAdd`, whose rows have `length` elements.
//
// The block reads THREADS terms at a time. Each element belongs to one thread, which receives a bit
// mask of the terms that it must add, and adds them in order. The sums are therefore repeatable.
// `get_index` and `get_update` take an operand pair, a row of the batch and a column.
template <int WIDTH, int PAIR_COUNT, class GetIndex, class GetUpdate, class Finish>
__device__ __forceinline__ void scatter_tile(
    int tile, int length, int row_count, real* scratch, GetIndex get_index, GetUpdate get_update, Finish finish) {
  constexpr int MASK_COUNT = THREADS / 32;
  real* sums = scratch;
  real* updates = sums + WIDTH;
  unsigned* offsets = (unsigned*)(updates + THREADS);
  unsigned* masks = offsets + THREADS;
  const int thread = threadIdx.x, row_tiles = (length + WIDTH - 1) / WIDTH;
  const int column = tile / row_tiles, first = tile % row_tiles * WIDTH;
  for (int offset = thread; offset < WIDTH; offset += THREADS) sums[offset] = 0;
  for (int n = 0; n < MASK_COUNT; n++) masks[n * THREADS + thread] = 0;

#pragma unroll 1
  for (int pair = 0; pair < PAIR_COUNT; pair++) {
#pragma unroll 1
    for (int first_row = 0; first_row < row_count; first_row += THREADS) {
      const int row = first_row + thread;
      unsigned offset = WIDTH;
      if (row < row_count) offset = minimum(get_index(pair, row, column), length - 1u) - first;
      __syncthreads();  // the previous terms are added, and the masks are clear
      if (offset < WIDTH) {
        offsets[thread] = offset;
        updates[thread] = get_update(pair, row, column);
        atomicOr(&masks[thread / 32 * THREADS + offset % THREADS], 1u << thread % 32);
      }
      __syncthreads();  // the terms and the masks are written
      for (int n = 0; n < MASK_COUNT; n++) {
        for (unsigned mask = masks[n * THREADS + thread]; mask; mask &= mask - 1) {
          const int term = 32 * n + __ffs(mask) - 1;
          sums[offsets[term]] += updates[term];
        }
        masks[n * THREADS + thread] = 0;
      }
    }
  }

#pragma unroll 1
  for (int offset = thread; offset < WIDTH && first + offset < length; offset += THREADS)
    finish(column, first + offset, sums[offset]);
}
