// A matrix product whose operands pass through shared memory, in a pipeline of asynchronous copies.
//
// A tile consists of 32 x 32 subtiles. Lane 4 * g + t of a warp accumulates rows 4 * g to 4 * g + 3
// and columns 8 * t to 8 * t + 7 of a subtile. TF32_PRODUCTS selects the arithmetic: 0 for scalar
// multiply-adds, 1 for a TF32 product, and 3 for the sum of three, which has float32 accuracy.

// The offset of an element in a matrix of COLUMNS columns, a multiple of 32. The XOR permutes
// groups of 8 columns, so that fragments load without bank conflicts in either orientation.
template <int COLUMNS>
__device__ __forceinline__ unsigned get_swizzled_offset(unsigned row, unsigned column) {
  return row * COLUMNS + (column ^ ((row & 4) << 2 | (row & 8)));
}

// 4 rows of the left operand, or 4 columns of the right, at 4 consecutive depths: at[index][depth].
struct Fragment { real at[4][4]; };

// `index` and `k` are multiples of 4. K_MAJOR says that the rows of `matrix` run along the depth.
template <int COLUMNS, bool K_MAJOR>
__device__ __forceinline__ Fragment load_swizzled_fragment(const real* matrix, int index, int k) {
  const real* start = matrix + get_swizzled_offset<COLUMNS>(K_MAJOR ? index : k, K_MAJOR ? k : index);
  Fragment fragment;
#pragma unroll
  for (int row = 0; row < 4; row++) {
    const auto values = load_vector<4>(start + row * COLUMNS);
#pragma unroll
    for (int column = 0; column < 4; column++)
      fragment.at[K_MAJOR ? row : column][K_MAJOR ? column : row] = values.at[column];
  }
  return fragment;
}

// A row-major operand in global memory, with rows of STRIDE elements. INDEXED says that it is a
// field of the data, from which `rows` selects.
template <int STRIDE, bool K_MAJOR, bool INDEXED>
struct GlobalOperand {
  const real* data;
  Rows rows;

  // Copies LENGTH rows of the left operand, or columns of the right, DEPTH depths at a time. A panel
  // has the orientation of the operand, and zeros beyond its edges. A thread copies 4 columns of
  // every PASS_ROWS-th row.
  template <int LENGTH, int DEPTH>
  struct Panels {
    static constexpr int ROWS = K_MAJOR ? LENGTH : DEPTH, COLUMNS = K_MAJOR ? DEPTH : LENGTH;
    static constexpr int SIZE = ROWS * COLUMNS, PASS_ROWS = THREADS / (COLUMNS / 4), PASSES = ROWS / PASS_ROWS;
    static constexpr int COPY_SIZE = get_copy_size(STRIDE % 4 * sizeof(real));

    const Rows rows;
    const unsigned thread_row = get_thread() / (COLUMNS / 4), thread_column = get_thread() % (COLUMNS / 4) * 4;
    const int row_count;
    // This thread's first element of the next panel. With INDEXED, `pointer` is in row 0 of the data.
    int row, column;
    const real* pointer;
    unsigned data_rows[PASSES];

    __device__ __forceinline__ Panels(GlobalOperand operand, int first, int length, int depth)
        : rows(operand.rows), row_count(K_MAJOR ? length : depth),
          row(thread_row + (K_MAJOR ? first : 0)), column(thread_column + (K_MAJOR ? 0 : first)),
          pointer(operand.data + (INDEXED ? 0 : (long long)row * STRIDE) + column) {
      load_data_rows();
    }

    __device__ __forceinline__ void load_data_rows() {
      if constexpr (INDEXED) {
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++)
          data_rows[pass] = rows.get_data_row(minimum(row + pass * PASS_ROWS, row_count - 1));
      }
    }

    // Starts to copy the next panel along the depth.
    __device__ __forceinline__ void start_copy(real* panel) {
#pragma unroll
      for (int pass = 0; pass < PASSES; pass++) {
        const real* source = pointer + (long long)(INDEXED ? data_rows[pass] : pass * PASS_ROWS) * STRIDE;
        real* target = panel + get_swizzled_offset<COLUMNS>(thread_row + pass * PASS_ROWS, thread_column);
#pragma unroll
        for (int n = 0; n < 4; n += COPY_SIZE / sizeof(real)) {
          const bool is_valid = row < row_count - pass * PASS_ROWS && (STRIDE % COLUMNS == 0 || column < STRIDE - n);
          copy_async<COPY_SIZE>(target + n, source + n, is_valid);
        }
      }
      if constexpr (K_MAJOR) {
        column += DEPTH, pointer += DEPTH;
      } else {
        row += DEPTH, pointer += INDEXED ? 0 : (long long)DEPTH * STRIDE;
        load_data_rows();  // one panel ahead, so that the copies do not wait for the indices
      }
    }

    // `index` and `k` are relative to `panel`, which begins at depth `first_k`.
    __device__ __forceinline__ Fragment load_fragment(const real* panel, int first_k, int index, int k) const {
      return load_swizzled_fragment<COLUMNS, K_MAJOR>(panel, index, k);
    }
  };
};

// An operand that an earlier task left in shared memory, swizzled, with COLUMNS columns. Memory
// beyond its edges is allocated but undefined.
template <int COLUMNS, bool K_MAJOR>
struct SharedOperand {
  const real* data;

  template <int LENGTH, int DEPTH>
  struct Panels {
    static constexpr int SIZE = 0;
    const real* data;
    const int first, depth;

    __device__ __forceinline__ Panels(SharedOperand operand, int first, int length, int depth)
        : data(operand.data), first(first), depth(depth) {}

    __device__ __forceinline__ void start_copy(real*) {}

    __device__ __forceinline__ Fragment load_fragment(const real*, int first_k, int index, int k) const {
      Fragment fragment = load_swizzled_fragment<COLUMNS, K_MAJOR>(data, first + index, first_k + k);
      if (depth % DEPTH != 0) {
#pragma unroll
        for (int n = 0; n < 16; n++)
          if (first_k + k + n % 4 >= depth) fragment.at[n / 4][n % 4] = 0;
      }
      return fragment;
    }
  };
};

// One lane's 4 x 8 results of a subtile.
struct SubtileSums { real at[4][8]; };

// `high` is a fragment rounded to TF32, and `low` is the rounding error.
struct SplitFragment {
  float high[4][4], low[4][4];

  __device__ __forceinline__ explicit SplitFragment(const Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < 4; i++)
#pragma unroll
      for (int k = 0; k < 4; k++) {
        high[i][k] = round_to_tf32(fragment.at[i][k]);
        low[i][k] = fragment.at[i][k] - high[i][k];
      }
  }
};

// Rows i and i + 1 of `left` by column j of `right`, at depths k and k + 1. The instruction's rows,
// columns and depths are a permutation of the subtile's.
__device__ __forceinline__ void multiply_pairs(
    float* sums, const float (&left)[4][4], const float (&right)[4][4], int i, int j, int k) {
  const float a[] = {left[i][k], left[i + 1][k], left[i][k + 1], left[i + 1][k + 1]};
  const float b[] = {right[j][k], right[j][k + 1]};
  multiply_add_tf32(sums, a, b);
}

// Tensor cores truncate their sums. For float32 accuracy they therefore sum only these 16 depths,
// smallest terms first, and the result is added to `totals` with rounding to nearest.
__device__ __forceinline__ void multiply_fragments(
    SubtileSums& totals, const SplitFragment& left, const SplitFragment& right) {
  constexpr bool SPLIT = TF32_PRODUCTS == 3;
#pragma unroll
  for (int n = 0; n < 8; n++) {
    const int i = n / 4 * 2, j = n % 4;
    float sums[4];
#pragma unroll
    for (int m = 0; m < 4; m++) sums[m] = SPLIT ? 0 : totals.at[i + m / 2][j + m % 2 * 4];
    if constexpr (SPLIT) {
      multiply_pairs(sums, left.low, right.high, i, j, 0);
      multiply_pairs(sums, left.high, right.low, i, j, 0);
      multiply_pairs(sums, left.low, right.high, i, j, 2);
      multiply_pairs(sums, left.high, right.low, i, j, 2);
    }
    multiply_pairs(sums, left.high, right.high, i, j, 0);
    multiply_pairs(sums, left.high, right.high, i, j, 2);
#pragma unroll
    for (int m = 0; m < 4; m++) {
      real& total = totals.at[i + m / 2][j + m % 2 * 4];
      total = SPLIT ? total + sums[m] : sums[m];
    }
  }
}

// Adds depths k to k + 15 to a warp's SUBTILES vertically adjacent subtiles, from (row, column).
// `left(index, k)` and `right(index, k)` return fragments.
template <int SUBTILES, class Left, class Right>
__device__ __forceinline__ void multiply_subtiles(
    SubtileSums (&totals)[SUBTILES], Left left, Right right, int row, int column, int k) {
  const int g = get_thread() % 32 / 4, t = get_thread() % 4;
  if constexpr (TF32_PRODUCTS > 0) {
    const SplitFragment right_fragment(right(column + 4 * g, k + 4 * t));
#pragma unroll
    for (int n = 0; n < SUBTILES; n++)
      multiply_fragments(totals[n], SplitFragment(left(row + 32 * n + 4 * g, k + 4 * t)), right_fragment);
  } else {
#pragma unroll 1
    for (int first_k = k; first_k < k + 16; first_k += 4)
#pragma unroll
      for (int n = 0; n < 2 * SUBTILES; n++) {
        const Fragment left_fragment = left(row + n / 2 * 32 + 4 * g, first_k);
        const Fragment right_fragment = right(column + 8 * t + n % 2 * 4, first_k);
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
          for (int j = 0; j < 4; j++)
#pragma unroll
            for (int m = 0; m < 4; m++)
              totals[n / 2].at[i][n % 2 * 4 + j] += left_fragment.at[i][m] * right_fragment.at[j][m];
      }
  }
}

// One HEIGHT x WIDTH tile of a product. A warp computes SUBTILES subtiles. GROUPS groups of warps
// divide each panel's DEPTH, and are added in a fixed order. STAGES panels are in flight or in use.
template <int HEIGHT, int WIDTH, int DEPTH, int SUBTILES, int GROUPS, int STAGES, int VECTOR,
          class LeftOperand, class RightOperand, class Load, class Finish>
__device__ __forceinline__ void multiply_staged(
    int tile, int height, int width, int depth, LeftOperand left_operand, RightOperand right_operand,
    Load load, Finish finish) {
  const int column_tiles = ceil_div(width, WIDTH);
  const int first_row = tile / column_tiles * HEIGHT, first_column = tile % column_tiles * WIDTH;
  if (first_row >= height) return;
  constexpr int WARP_COLUMNS = WIDTH / 32, GROUP_WARPS = HEIGHT / (32 * SUBTILES) * WARP_COLUMNS;
  const int warp = get_thread() / 32, group = warp / GROUP_WARPS;
  const int row = warp % GROUP_WARPS / WARP_COLUMNS * 32 * SUBTILES, column = warp % WARP_COLUMNS * 32;
  const bool is_active = group < GROUPS && first_row + row < height && first_column + column < width;

  typename LeftOperand::template Panels<HEIGHT, DEPTH> left(left_operand, first_row, height, depth);
  typename RightOperand::template Panels<WIDTH, DEPTH> right(right_operand, first_column, width, depth);
  constexpr int LEFT_SIZE = decltype(left)::SIZE, STAGE_SIZE = LEFT_SIZE + decltype(right)::SIZE;
  const auto get_stage = [](unsigned panel) { return get_scratch() + panel % STAGES * STAGE_SIZE; };
  const auto start_copies = [&](int panel) {
    if (panel * DEPTH < depth) {
      left.start_copy(get_stage(panel));
      right.start_copy(get_stage(panel) + LEFT_SIZE);
    }
    commit_copies();
  };
  if constexpr (STAGE_SIZE > 0) {
#pragma unroll
    for (int panel = 0; panel < STAGES - 1; panel++) start_copies(panel);
  }

  Epilogue<HEIGHT, WIDTH, VECTOR, Load, Finish> epilogue{first_row, first_column, height, width, load, finish};
  // Operands that occupy few registers stay in them during the product, which hides their latency.
  constexpr bool LOADS_EARLY = sizeof(epilogue.operands) <= 64;
  if (LOADS_EARLY) epilogue.load_operands();

  SubtileSums totals[SUBTILES] = {};
#pragma unroll 1
  for (int panel = 0; panel * DEPTH < depth; panel++) {
    if constexpr (STAGE_SIZE > 0) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // this panel is written, and the previous one has been read
      start_copies(panel + STAGES - 1);
    }
    const real* stage = get_stage(panel);
    const auto load_left = [&](int i, int k) { return left.load_fragment(stage, panel * DEPTH, i, k); };
    const auto load_right = [&](int j, int k) { return right.load_fragment(stage + LEFT_SIZE, panel * DEPTH, j, k); };
    const int first_k = group * (DEPTH / GROUPS);
    if (is_active && panel * DEPTH + first_k < depth) {
#pragma unroll
      for (int k = 0; k < DEPTH / GROUPS; k += 16)
        multiply_subtiles<SUBTILES>(totals, load_left, load_right, row, column, first_k + k);
    }
  }
  if (!LOADS_EARLY) epilogue.load_operands();

  // The sums pass through shared memory, so that a warp finishes consecutive columns. Four elements
  // of padding after every fourth row prevent bank conflicts.
  constexpr int PART_STRIDE = HEIGHT * (WIDTH + 1);
  const auto get_sums = [](unsigned i, unsigned j) { return get_scratch() + i * WIDTH + i / 4 * 4 + j; };
  if constexpr (STAGE_SIZE > 0) __syncthreads();  // the last panel has been read
  if (is_active) {
    real* start = get_sums(row + get_thread() % 32 / 4 * 4, column + get_thread() % 4 * 8) + group * PART_STRIDE;
#pragma unroll
    for (int n = 0; n < 8 * SUBTILES; n++) {
      const real* sums = totals[n / 8].at[n / 2 % 4] + n % 2 * 4;
      store_vector(start + n / 8 * 32 * (WIDTH + 1) + n / 2 % 4 * WIDTH + n % 2 * 4,
                   Vector<real, 4>{sums[0], sums[1], sums[2], sums[3]});
    }
  }
  __syncthreads();  // the partial sums of a staged product are written
  epilogue.finish_tile([&](int i, int j) { return add_parts<GROUPS, PART_STRIDE, VECTOR>(get_sums(i, j)); });
}
