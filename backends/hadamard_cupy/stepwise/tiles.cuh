// The header of every stepwise module, which defines `real`, THREADS and `Job` before it.
// All threads of a block call these functions together, and the caller puts a barrier after each.

// Shared memory begins with the scratch space of one tile.
extern __shared__ __align__(16) char shared_memory[];

// Consecutive rows of one batch, numbered from 0.
struct Rows {
  const unsigned* row_indices;  // the rows of the data that the chunk selects, or null for a range
  long long start;              // of the batch, in `row_indices` or else in the data
  int first, count;             // within the batch

  __device__ long long get_data_row(int i) const {
    const long long index = start + first + i;
    return row_indices ? row_indices[index] : index;
  }

  __device__ Rows get_partition(int part, int partition_rows) const {
    const int remaining = count - part * partition_rows;
    return Rows{row_indices, start, part * partition_rows, remaining < partition_rows ? remaining : partition_rows};
  }
};

// Unlike fmax and fmin, these propagate a NaN.
template <class T> __device__ __forceinline__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ __forceinline__ T minimum(T a, T b) { return a < b || a != a ? a : b; }

__device__ __forceinline__ void store_and_check_finite(real* address, real value, unsigned* diverged) {
  *address = value;
  if (value - value != 0) atomicOr(diverged, 1u);
}

__device__ __forceinline__ void copy_array(real* target, const real* source, long long count, int block, int block_count) {
  for (long long index = block * THREADS + threadIdx.x; index < count; index += block_count * THREADS)
    target[index] = source[index];
}

// Calls epilogue(i, j) for SIZE consecutive elements of a matrix.
template <int SIZE, int WIDTH, class Epilogue>
__device__ __forceinline__ void map_tile(int tile, int height, Epilogue epilogue) {
  const int count = minimum(SIZE, height * WIDTH - tile * SIZE);
  for (int index = threadIdx.x; index < count; index += THREADS)
    epilogue((tile * SIZE + index) / WIDTH, (tile * SIZE + index) % WIDTH);
}

// THREADS / LANES results of a reduction. LANES threads compute each, and their partial sums are
// combined in a fixed order.
template <int AXIS, int LANES, class Term, class Combine, class Epilogue>
__device__ __forceinline__ void reduce_tile(
    int tile, int length, int depth, real identity, Term term, Combine combine, Epilogue epilogue) {
  constexpr int RESULTS = THREADS / LANES;
  if (tile * RESULTS >= length) return;
  // Along either axis, consecutive threads read consecutive columns.
  const int thread = threadIdx.x;
  const int slot = AXIS ? thread / LANES : thread % RESULTS;
  const int lane = AXIS ? thread % LANES : thread / RESULTS;
  const int index = tile * RESULTS + slot;
  real total = identity;
  if (index < length)
    for (int k = lane; k < depth; k += LANES) total = combine(total, term(AXIS ? index : k, AXIS ? k : index));
  if constexpr (LANES > 1) {
    real* parts = (real*)shared_memory;
    parts[thread] = total;
    __syncthreads();  // every lane's part is written
    if (lane == 0)
      for (int other = 1; other < LANES; other++)
        total = combine(total, parts[thread + other * (AXIS ? 1 : RESULTS)]);
  }
  if (lane == 0 && index < length) epilogue(AXIS ? index : 0, AXIS ? 0 : index, total);
}

struct __align__(16) Quad { real values[4]; };

// LENGTH rows of a product's left operand, or columns of its right, to a depth of DEPTH. They are
// loaded into registers and then stored to shared memory. K_MAJOR says that the operand is
// contiguous in depth.
template <int LENGTH, int DEPTH, bool K_MAJOR>
struct Panel {
  static constexpr int STRIDE = LENGTH + 4;  // keeps quads aligned and avoids bank conflicts
  static constexpr int THREAD_ELEMENTS = (LENGTH * DEPTH + THREADS - 1) / THREADS;
  real registers[THREAD_ELEMENTS];

  static __device__ __forceinline__ int get_row(unsigned index) { return K_MAJOR ? index / 8 % LENGTH : index % LENGTH; }
  static __device__ __forceinline__ int get_k(unsigned index) { return K_MAJOR ? index / (8 * LENGTH) * 8 + index % 8 : index / LENGTH; }

  template <class Read>
  __device__ __forceinline__ void load_registers(int first, int length, int first_k, int depth, Read read) {
#pragma unroll
    for (int n = 0; n < THREAD_ELEMENTS; n++) {
      const unsigned index = n * THREADS + threadIdx.x;
      const int i = first + get_row(index), k = first_k + get_k(index);
      registers[n] = index < LENGTH * DEPTH && i < length && k < depth ? read(i, k) : real(0);
    }
  }

  __device__ __forceinline__ void store_shared(real* panel) const {
#pragma unroll
    for (int n = 0; n < THREAD_ELEMENTS; n++) {
      const unsigned index = n * THREADS + threadIdx.x;
      if (index < LENGTH * DEPTH) panel[get_k(index) * STRIDE + get_row(index)] = registers[n];
    }
  }
};

// One HEIGHT x WIDTH tile of a matrix product. A thread sums QUADS blocks of 4 x 4. Where that
// would leave threads idle, GROUPS groups divide the depth, and are added in a fixed order.
template <int HEIGHT, int WIDTH, int DEPTH, int QUADS, int GROUPS, bool LEFT_K_MAJOR, bool RIGHT_K_MAJOR,
          class Left, class Right, class Epilogue>
__device__ __forceinline__ void multiply_tile(
    int tile, int height, int width, int depth, Left read_left, Right read_right, Epilogue epilogue) {
  const int column_tiles = (width + WIDTH - 1) / WIDTH;
  const int first_row = tile / column_tiles * HEIGHT, first_column = tile % column_tiles * WIDTH;
  if (first_row >= height) return;
  constexpr int THREAD_HEIGHT = 4 * QUADS, GROUP_THREADS = HEIGHT / THREAD_HEIGHT * (WIDTH / 4);
  const int group = threadIdx.x / GROUP_THREADS, lane = threadIdx.x % GROUP_THREADS;
  const int row = lane / (WIDTH / 4) * THREAD_HEIGHT, column = lane % (WIDTH / 4) * 4;
  const bool is_active = group < GROUPS && first_row + row < height && first_column + column < width;

  Panel<HEIGHT, DEPTH, LEFT_K_MAJOR> left;
  Panel<WIDTH, DEPTH, RIGHT_K_MAJOR> right;
  real* left_panel = (real*)shared_memory;
  real* right_panel = left_panel + DEPTH * left.STRIDE;
  Quad sums[THREAD_HEIGHT] = {};
  // Each iteration loads the next panels while it multiplies the current ones.
#pragma unroll 1
  for (int first_k = 0;; first_k += DEPTH) {
    if (first_k < depth) {
      left.load_registers(first_row, height, first_k, depth, read_left);
      right.load_registers(first_column, width, first_k, depth, [&](int j, int k) { return read_right(k, j); });
    }
    if (first_k > 0) {
      if (is_active) {
#pragma unroll 8
        for (int iteration = 0; iteration < DEPTH / GROUPS; iteration++) {
          const int k = iteration * GROUPS + group;
          const Quad b = *(const Quad*)(right_panel + k * right.STRIDE + column);
#pragma unroll
          for (int quad = 0; quad < QUADS; quad++) {
            const Quad a = *(const Quad*)(left_panel + k * left.STRIDE + row + 4 * quad);
#pragma unroll
            for (int i = 0; i < 4; i++)
#pragma unroll
              for (int j = 0; j < 4; j++) sums[4 * quad + i].values[j] += a.values[i] * b.values[j];
          }
        }
      }
      __syncthreads();  // the panels have been read
    }
    if (first_k >= depth) break;
    left.store_shared(left_panel);
    right.store_shared(right_panel);
    __syncthreads();  // the panels are written
  }

  // The sums pass through shared memory, so `epilogue` is inlined once and its accesses coalesce.
  real* parts = (real*)shared_memory;
  if (is_active) {
#pragma unroll
    for (int i = 0; i < THREAD_HEIGHT; i++) *(Quad*)(parts + (group * HEIGHT + row + i) * WIDTH + column) = sums[i];
  }
  __syncthreads();  // every group's sums are written
#pragma unroll 1
  for (int index = threadIdx.x; index < HEIGHT * WIDTH; index += THREADS) {
    const int i = first_row + index / WIDTH, j = first_column + index % WIDTH;
    if (i >= height || j >= width) continue;
    real total = parts[index];
    for (int other = 1; other < GROUPS; other++) total += parts[other * HEIGHT * WIDTH + index];
    epilogue(i, j, total);
  }
}
