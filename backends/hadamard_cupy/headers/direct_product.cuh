// A matrix product that reads its operands without staging. It has the lowest latency for a few
// rows, and for operands that are in shared memory already.

// LENGTH rows of a left operand or columns of a right operand, by DEPTH, in registers.
// K_MAJOR says that the operand is contiguous in depth. `address(i, k)` points to an element.
template <int LENGTH, int DEPTH, bool K_MAJOR>
struct DirectFragment {
  static constexpr int VECTOR = K_MAJOR ? DEPTH : LENGTH, COUNT = K_MAJOR ? LENGTH : DEPTH;
  Vector<real, VECTOR> vectors[COUNT];

  // An index that reaches LIMIT is clamped. Without K_MAJOR, LENGTH must divide LIMIT.
  template <int LIMIT, class Address>
  __device__ __forceinline__ void load(int first, int k, Address address) {
#pragma unroll
    for (int n = 0; n < COUNT; n++) {
      const int i = LIMIT % LENGTH == 0 ? first + n : minimum(first + n, LIMIT - 1);
      vectors[n] = load_vector<VECTOR>(K_MAJOR ? address(i, k) : address(first, k + n));
    }
  }

  __device__ __forceinline__ real get(int i, int k) const { return K_MAJOR ? vectors[i].at[k] : vectors[k].at[i]; }
};

// One thread's THREAD_HEIGHT x THREAD_WIDTH sums of a HEIGHT x WIDTH tile. GROUPS groups of threads
// divide the depth. In each iteration, a group adds THREAD_DEPTH consecutive terms.
template <int HEIGHT_, int WIDTH_, int THREAD_HEIGHT, int THREAD_WIDTH, int THREAD_DEPTH, int GROUPS_,
          int UNROLL, bool LEFT_K_MAJOR, bool RIGHT_K_MAJOR>
struct DirectAccumulator {
  static constexpr int HEIGHT = HEIGHT_, WIDTH = WIDTH_, GROUPS = GROUPS_;
  static constexpr int ITERATION_DEPTH = GROUPS * THREAD_DEPTH;
  static constexpr int COLUMN_LANES = WIDTH / THREAD_WIDTH, LANES = HEIGHT / THREAD_HEIGHT * COLUMN_LANES;
  static constexpr int PART_STRIDE = ceil_div(HEIGHT * WIDTH, 8) * 8 + 4;  // against bank conflicts
  typedef DirectFragment<THREAD_HEIGHT, THREAD_DEPTH, LEFT_K_MAJOR> LeftFragment;
  typedef DirectFragment<THREAD_WIDTH, THREAD_DEPTH, RIGHT_K_MAJOR> RightFragment;

  // Consecutive threads read consecutive addresses of the right operand.
  const int group = RIGHT_K_MAJOR ? get_thread() % GROUPS : get_thread() / LANES;
  const int lane = RIGHT_K_MAJOR ? get_thread() / GROUPS : get_thread() % LANES;
  const int row = LANES == COLUMN_LANES ? 0 : lane / COLUMN_LANES * THREAD_HEIGHT;
  const int column = lane % COLUMN_LANES * THREAD_WIDTH;
  Vector<real, THREAD_WIDTH> sums[THREAD_HEIGHT] = {};

  __device__ __forceinline__ bool is_active(int height, int width) const {
    return get_thread() < GROUPS * LANES && row < height && column < width;
  }

  __device__ __forceinline__ int get_k(int iteration) const {
    return iteration * ITERATION_DEPTH + group * THREAD_DEPTH;
  }

  __device__ __forceinline__ void multiply(const LeftFragment& left, const RightFragment& right) {
#pragma unroll
    for (int k = 0; k < THREAD_DEPTH; k++)
#pragma unroll
      for (int i = 0; i < THREAD_HEIGHT; i++)
#pragma unroll
        for (int j = 0; j < THREAD_WIDTH; j++) sums[i].at[j] += left.get(i, k) * right.get(j, k);
  }

  // Adds the terms of one tile of a MAX_HEIGHT x MAX_WIDTH product. This form is for operands in
  // shared memory, and for a `depth` that is known only at run time.
  template <int MAX_HEIGHT, int MAX_WIDTH, class Left, class Right>
  __device__ __forceinline__ void add_terms(int first_row, int first_column, int depth, Left left, Right right) {
    const auto add_iteration = [&](int iteration) {
      LeftFragment left_fragment;
      RightFragment right_fragment;
      left_fragment.template load<MAX_HEIGHT>(first_row + row, get_k(iteration), left);
      right_fragment.template load<MAX_WIDTH>(first_column + column, get_k(iteration), right);
      multiply(left_fragment, right_fragment);
    };
    const unsigned count = depth / ITERATION_DEPTH;
    // Threads that read different rows of `right` start at different depths, against bank conflicts.
    const unsigned rotation = RIGHT_K_MAJOR && ITERATION_DEPTH < 32 ? lane % COLUMN_LANES : 0;
#pragma unroll UNROLL
    for (unsigned iteration = 0; iteration < count; iteration++)
      add_iteration(RIGHT_K_MAJOR ? (iteration + rotation) % count : iteration);
    if (group * THREAD_DEPTH < depth % ITERATION_DEPTH) add_iteration(count);
  }

  // The same for a right operand in global memory, which is loaded UNROLL iterations before its use.
  template <int MAX_HEIGHT, int MAX_WIDTH, int DEPTH, class Left, class Right>
  __device__ __forceinline__ void stream_terms(int first_row, int first_column, Left left, Right right) {
    constexpr int COUNT = ceil_div(DEPTH, ITERATION_DEPTH), FULL_COUNT = DEPTH / ITERATION_DEPTH;
    constexpr int TAIL = (COUNT - 1) / UNROLL * UNROLL;
    const auto has_terms = [&](int iteration) { return iteration < FULL_COUNT || get_k(iteration) < DEPTH; };
    RightFragment ring[UNROLL];
    const auto add_iteration = [&](int iteration, int slot) {
      LeftFragment left_fragment;
      left_fragment.template load<MAX_HEIGHT>(first_row + row, get_k(iteration), left);
      multiply(left_fragment, ring[slot]);
    };
#pragma unroll
    for (int slot = 0; slot < UNROLL; slot++)
      if (has_terms(slot)) ring[slot].template load<MAX_WIDTH>(first_column + column, get_k(slot), right);
#pragma unroll 1
    for (int iteration = 0; iteration < TAIL; iteration += UNROLL) {
#pragma unroll
      for (int slot = 0; slot < UNROLL; slot++) {
        add_iteration(iteration + slot, slot);
        const int k = get_k(iteration + slot + UNROLL);
        if (TAIL + slot < FULL_COUNT || k < DEPTH) ring[slot].template load<MAX_WIDTH>(first_column + column, k, right);
      }
    }
#pragma unroll
    for (int slot = 0; slot < COUNT - TAIL; slot++)
      if (has_terms(TAIL + slot)) add_iteration(TAIL + slot, slot);
  }

  __device__ __forceinline__ void store_sums() const {
#pragma unroll
    for (int i = 0; i < THREAD_HEIGHT; i++)
      store_vector(get_scratch() + group * PART_STRIDE + (row + i) * WIDTH + column, sums[i]);
  }
};

// One tile of a `height` x WIDTH product. `left(i, k)` and `right(k, j)` return addresses, for any
// i below MAX_HEIGHT. STREAMED_DEPTH is `depth` to select `stream_terms`, and otherwise 0.
template <class Sums, int MAX_HEIGHT, int WIDTH, int STREAMED_DEPTH, int VECTOR,
          class Left, class Right, class Load, class Finish>
__device__ __forceinline__ void multiply_direct(
    int tile, int height, int depth, Left left, Right right, Load load, Finish finish) {
  constexpr int COLUMN_TILES = ceil_div(WIDTH, Sums::WIDTH);
  const int first_row = tile / COLUMN_TILES * Sums::HEIGHT, first_column = tile % COLUMN_TILES * Sums::WIDTH;
  Epilogue<Sums::HEIGHT, Sums::WIDTH, VECTOR, Load, Finish> epilogue{first_row, first_column, height, WIDTH, load, finish};
  epilogue.load_operands();
  const auto transposed_right = [&](int j, int k) { return right(k, j); };
  Sums sums;
  if (sums.is_active(height - first_row, WIDTH - first_column)) {
    if constexpr (STREAMED_DEPTH > 0)
      sums.template stream_terms<MAX_HEIGHT, WIDTH, STREAMED_DEPTH>(first_row, first_column, left, transposed_right);
    else
      sums.template add_terms<MAX_HEIGHT, WIDTH>(first_row, first_column, depth, left, transposed_right);
    sums.store_sums();
  }
  __syncthreads();  // the partial sums of a direct product are written
  epilogue.finish_tile([](int row, int column) {
    return add_parts<Sums::GROUPS, Sums::PART_STRIDE, VECTOR>(get_scratch() + row * Sums::WIDTH + column);
  });
}
