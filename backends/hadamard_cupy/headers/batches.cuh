// The rows of a batch, and the prefetching of the next batches.

// Consecutive rows of one batch, indexed from 0.
struct Rows {
  const unsigned* row_indices;  // the rows of the data that the chunk selects, or null for a range
  long long start;              // of the batch, in `row_indices` or else in the data
  int first, count;             // within the batch

  __device__ __forceinline__ long long get_data_row(int i) const {
    const long long index = start + first + i;
    return row_indices ? row_indices[index] : index;
  }

  // Its count is not positive if the part is beyond the end of the batch.
  __device__ __forceinline__ Rows get_partition(int part, int partition_rows) const {
    return Rows{row_indices, start, part * partition_rows, minimum(count - part * partition_rows, partition_rows)};
  }
};

// Keeps three dependent global loads off a step's critical path. During step s, a block copies the
// table row of step s + 3, its row indices for step s + 2 and its data rows for step s + 1.
template <int COLUMN_COUNT, int BLOCK_ROWS>
struct BatchPrefetcher {
  static constexpr int THREAD_COUNT = THREADS - 32;  // the last warp serves the grid barrier
  double table_rows[4][COLUMN_COUNT];                // as in `job.scalar_table`
  unsigned row_indices[2][BLOCK_ROWS];

  __device__ __forceinline__ const double* get_scalars(int step) const { return table_rows[step & 3]; }

  __device__ __forceinline__ Rows get_batch(const Job& job, int step) const {
    const double* scalars = get_scalars(step);
    const long long start = job.first_row + (long long)scalars[COLUMN_COUNT - 1];
    return Rows{(const unsigned*)job.row_indices, start, 0, (int)scalars[0]};
  }

  __device__ __forceinline__ Rows get_block_rows(const Job& job, int step) const {
    if (step < 0 || step >= (int)job.step_count) return Rows{};
    return get_batch(job, step).get_partition(blockIdx.x, BLOCK_ROWS);
  }

  __device__ __forceinline__ void prefetch_scalars(const Job& job, int step) {
    if (step >= (int)job.step_count) return;
    const double* table_row = (const double*)job.scalar_table + (long long)step * COLUMN_COUNT;
#pragma unroll 1
    for (int column = get_thread(); column < COLUMN_COUNT; column += THREAD_COUNT)
      copy_async<8>(&table_rows[step & 3][column], table_row + column, true);
  }

  __device__ __forceinline__ void prefetch_indices(int step, const Rows& rows) {
    if (!rows.row_indices) return;
#pragma unroll 1
    for (int i = get_thread(); i < rows.count; i += THREAD_COUNT)
      copy_async<4>(&row_indices[step & 1][i], rows.row_indices + rows.start + rows.first + i, true);
  }

  // `buffers` holds BLOCK_ROWS rows for the even steps, and as many for the odd steps.
  template <int ROW_BYTES>
  __device__ __forceinline__ void prefetch_rows(int step, const Rows& rows, char* buffers, const char* data) {
    constexpr int SIZE = get_copy_size(ROW_BYTES);
    char* target = buffers + (step & 1) * BLOCK_ROWS * ROW_BYTES;
#pragma unroll 1
    for (int offset = get_thread() * SIZE; offset < rows.count * ROW_BYTES; offset += THREAD_COUNT * SIZE) {
      const unsigned i = (unsigned)offset / ROW_BYTES;
      const long long row = rows.row_indices ? row_indices[step & 1][i] : rows.start + rows.first + i;
      copy_async<SIZE>(target + offset, data + (row - i) * ROW_BYTES + offset, true);
    }
  }
};
