// Products with a sparse batch. Every schedule includes this header.
//
// A row has SLOTS column indices in increasing order. Those of its padding are the column count.

// Returns the sum of `get_term(slot, index)` over the stored entries of one row.
template <int SLOTS, class GetIndex, class GetTerm>
__device__ __forceinline__ real sum_sparse_row(unsigned column_count, GetIndex get_index, GetTerm get_term) {
  real total = 0;
  for (int slot = 0; slot < SLOTS; slot++) {
    const unsigned index = get_index(slot);
    if (index >= column_count) break;
    total += get_term(slot, index);
  }
  return total;
}

// Returns the first slot of `row` whose index is at least `bound`.
template <int SLOTS, class GetIndex>
__device__ __forceinline__ int find_slot(int row, unsigned bound, GetIndex get_index) {
  int low = 0;
  for (int high = SLOTS; low < high;) {
    const int middle = (low + high) / 2;
    if (get_index(row, middle) < bound) low = middle + 1;
    else high = middle;
  }
  return low;
}

// One HEIGHT x WIDTH tile of a `SparseScatter`. Each thread searches one row of the batch for the
// tile's entries. Then one thread for each column adds them, in the order of the batch.
template <int HEIGHT, int WIDTH, int SLOTS, class GetIndex, class GetValue, class GetRow, class Finish>
__device__ __forceinline__ void scatter_sparse_tile(
    int tile, int height, int width, int row_count, real* scratch,
    GetIndex get_index, GetValue get_value, GetRow get_row, Finish finish) {
  real* sums = scratch;
  int* first_slots = (int*)(sums + HEIGHT * WIDTH);
  int* end_slots = first_slots + THREADS;
  const int thread = threadIdx.x, column_tiles = (width + WIDTH - 1) / WIDTH;
  const int first = tile / column_tiles * HEIGHT, end = minimum(first + HEIGHT, height);
  const int first_column = tile % column_tiles * WIDTH;
  for (int offset = thread; offset < HEIGHT * WIDTH; offset += THREADS) sums[offset] = 0;

#pragma unroll 1
  for (int first_row = 0; first_row < row_count; first_row += THREADS) {
    const int count = minimum(THREADS, row_count - first_row);
    if (thread < count) {
      first_slots[thread] = find_slot<SLOTS>(first_row + thread, first, get_index);
      end_slots[thread] = find_slot<SLOTS>(first_row + thread, end, get_index);
    }
    __syncthreads();  // the slots are written
    if (thread < WIDTH && first_column + thread < width) {
      for (int n = 0; n < count; n++) {
        for (int slot = first_slots[n]; slot < end_slots[n]; slot++) {
          const unsigned offset = get_index(first_row + n, slot) - first;
          if (offset < HEIGHT)
            sums[offset * WIDTH + thread] += get_value(first_row + n, slot) * get_row(first_row + n, first_column + thread);
        }
      }
    }
    __syncthreads();  // the slots are read, and the sums are written
  }

#pragma unroll 1
  for (int offset = thread; offset < HEIGHT * WIDTH; offset += THREADS) {
    const int i = first + offset / WIDTH, j = first_column + offset % WIDTH;
    if (i < height && j < width) finish(i, j, sums[offset]);
  }
}
