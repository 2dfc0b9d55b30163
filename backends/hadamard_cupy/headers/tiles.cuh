// The epilogue of a tile, and tiles of maps and reductions.
//
// All threads of a block call a tile's function together. Its epilogue is two lambdas:
// `load(i, j)` returns the operands of VECTOR consecutive columns, and `finish(i, j, totals,
// operands)` computes and stores them. They are separate so that the loads can be issued before
// the sum, and because the compiler must assume that a store aliases the loads that follow it.

template <int HEIGHT, int WIDTH, int VECTOR, class Load, class Finish>
struct Epilogue {
  using Operands = decltype((*(Load*)nullptr)(0, 0));
  static constexpr int COLUMNS = WIDTH / VECTOR, PASSES = ceil_div(HEIGHT * COLUMNS, THREADS);
  static constexpr int MAX_GROUP = sizeof(Operands) > 128 ? 1 : sizeof(Operands) > 64 ? 2 : VECTOR > 1 ? 4 : 8;
  static constexpr int GROUP = PASSES < MAX_GROUP ? PASSES : MAX_GROUP;  // passes loaded together

  const int first_row, first_column, height, width;  // of the tile, and of the whole result
  Load load;
  Finish finish;
  Operands operands[GROUP];

  // Calls `visit(n, row, column)` for this thread's vectors in GROUP passes over the tile.
  template <class Visit>
  __device__ __forceinline__ void visit_vectors(int first_pass, Visit visit) const {
#pragma unroll
    for (int n = 0; n < GROUP; n++) {
      const unsigned index = (first_pass + n) * THREADS + get_thread();
      const int row = index / COLUMNS, column = index % COLUMNS * VECTOR;
      if (HEIGHT * COLUMNS % (GROUP * THREADS) == 0 || index < HEIGHT * COLUMNS)
        if (first_row + row < height && (width % WIDTH == 0 || first_column + column < width))
          visit(n, row, column);
    }
  }

  __device__ __forceinline__ void load_operands(int first_pass = 0) {
    visit_vectors(first_pass, [&](int n, int row, int column) {
      operands[n] = load(first_row + row, first_column + column);
    });
  }

  // Follows `load_operands()`. `get_totals(row, column)` returns a vector of the tile's sums.
  template <class GetTotals>
  __device__ __forceinline__ void finish_tile(GetTotals get_totals) {
#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass += GROUP) {
      if (pass > 0) load_operands(pass);
      Vector<real, VECTOR> totals[GROUP];
      visit_vectors(pass, [&](int n, int row, int column) { totals[n] = get_totals(row, column); });
      visit_vectors(pass, [&](int n, int row, int column) {
        finish(first_row + row, first_column + column, totals[n], operands[n]);
      });
    }
  }
};

// Returns an epilogue with VECTOR = 1 as one function of (i, j, total).
template <class Load, class Finish>
__device__ __forceinline__ auto join_epilogue(Load load, Finish finish) {
  return [=](int i, int j, real total) { finish(i, j, Vector<real, 1>{total}, load(i, j)); };
}

// Combines COUNT vectors, STRIDE elements apart, as a balanced tree.
template <int COUNT, int STRIDE, int VECTOR, class Combine>
__device__ __forceinline__ Vector<real, VECTOR> combine_parts(const real* parts, Combine combine) {
  if constexpr (COUNT == 1) {
    return load_vector<VECTOR>(parts);
  } else {
    auto totals = combine_parts<COUNT / 2, STRIDE, VECTOR>(parts, combine);
    const auto others = combine_parts<COUNT - COUNT / 2, STRIDE, VECTOR>(parts + COUNT / 2 * STRIDE, combine);
#pragma unroll
    for (int n = 0; n < VECTOR; n++) totals.at[n] = combine(totals.at[n], others.at[n]);
    return totals;
  }
}

template <int COUNT, int STRIDE, int VECTOR>
__device__ __forceinline__ Vector<real, VECTOR> add_parts(const real* parts) {
  return combine_parts<COUNT, STRIDE, VECTOR>(parts, [](real a, real b) { return a + b; });
}

// One HEIGHT x WIDTH tile of an elementwise kernel.
template <int HEIGHT, int WIDTH, int VECTOR, class Load, class Finish>
__device__ __forceinline__ void map_tile(int tile, int height, int width, Load load, Finish finish) {
  const int column_tiles = ceil_div(width, WIDTH);
  Epilogue<HEIGHT, WIDTH, VECTOR, Load, Finish> epilogue{
      tile / column_tiles * HEIGHT, tile % column_tiles * WIDTH, height, width, load, finish};
  epilogue.load_operands();
  epilogue.finish_tile([](int, int) { return Vector<real, VECTOR>{}; });
}

// Combines the terms `lane`, `lane` + LANES, ... of a reduction. `depth` is at most MAX_DEPTH.
template <int LANES, int MAX_DEPTH, class Term, class Combine>
__device__ __forceinline__ real reduce_lane(int lane, int depth, real identity, Term term, Combine combine) {
  // A branch for each term would serialize the loads, so an index beyond `depth` is clamped.
  constexpr int UNROLL = ceil_div(ceil_div(MAX_DEPTH, LANES), ceil_div(MAX_DEPTH, 32 * LANES));
  real total = identity;
  int first = 0;
#pragma unroll 1
  for (; first + UNROLL * LANES <= depth; first += UNROLL * LANES) {
#pragma unroll
    for (int n = 0; n < UNROLL; n++) total = combine(total, term(first + n * LANES + lane));
  }
  if (first < depth) {
#pragma unroll
    for (int n = 0; n < UNROLL; n++) {
      const int k = first + n * LANES + lane;
      const real value = term(minimum(k, depth - 1));
      total = combine(total, k < depth ? value : identity);
    }
  }
  return total;
}

// RESULTS results of a reduction along AXIS, with LANES threads for each.
template <int RESULTS, int LANES, int AXIS, int MAX_DEPTH, class Term, class Combine, class Load, class Finish>
__device__ __forceinline__ void reduce_tile(
    int tile, int length, int depth, real identity, Term term, Combine combine, Load load, Finish finish) {
  // Along either axis, consecutive threads read consecutive columns.
  const int slot = AXIS ? get_thread() / LANES : get_thread() % RESULTS;
  const int lane = AXIS ? get_thread() % LANES : get_thread() / RESULTS;
  const int first = tile * RESULTS;
  Epilogue<AXIS ? RESULTS : 1, AXIS ? 1 : RESULTS, 1, Load, Finish> epilogue{
      AXIS ? first : 0, AXIS ? 0 : first, AXIS ? length : 1, AXIS ? 1 : length, load, finish};
  epilogue.load_operands();
  constexpr int STRIDE = RESULTS | 1;  // odd, against bank conflicts
  const auto get_term = [&](int k) { return AXIS ? term(first + slot, k) : term(k, first + slot); };
  if (get_thread() < RESULTS * LANES && first + slot < length)
    get_scratch()[lane * STRIDE + slot] = reduce_lane<LANES, MAX_DEPTH>(lane, depth, identity, get_term, combine);
  __syncthreads();  // the partial reductions are written
  epilogue.finish_tile([&](int row, int column) {
    return combine_parts<LANES, STRIDE, 1>(get_scratch() + row + column, combine);
  });
}

// A whole reduction with one thread for each result, from `first_thread` on. It has no barrier, so
// independent reductions run concurrently on different warps.
template <int AXIS, int MAX_DEPTH, class Term, class Combine, class Load, class Finish>
__device__ __forceinline__ void reduce_sequentially(
    int first_thread, int length, int depth, real identity, Term term, Combine combine, Load load, Finish finish) {
#pragma unroll 1
  for (int index = (get_thread() - first_thread) % THREADS; index < length; index += THREADS) {
    const int i = AXIS ? index : 0, j = AXIS ? 0 : index;
    const auto operands = load(i, j);
    const auto get_term = [&](int k) { return AXIS ? term(i, k) : term(k, j); };
    finish(i, j, Vector<real, 1>{reduce_lane<1, MAX_DEPTH>(0, depth, identity, get_term, combine)}, operands);
  }
}
