// Evaluates `hadamard.backend.EpochOrder`, to the same row indices as `hadamard.model.random_streams`.
// The module defines THREADS, MAX_SORT_SHUFFLE_ROWS, FEISTEL_ROUNDS and `Request` before this header.

extern __shared__ __align__(16) char shared_memory[];

typedef unsigned long long uint64;

// `SeedSequence.generate_state(8)`, for the child of the request's sequence whose key is `epoch`.
struct SeedWords {
  unsigned at[8];

  __device__ __forceinline__ SeedWords(const Request& request, unsigned epoch) {
    unsigned pool[4], multiplier = request.hash_multiplier;
    const auto hash = [&](unsigned value, unsigned factor) {
      value ^= multiplier;
      multiplier *= factor;
      value *= multiplier;
      return value ^ value >> 16;
    };
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const unsigned mixed = 0xca01f9ddu * (unsigned)request.pool[n] - 0x4973f715u * hash(epoch, 0x931e8875u);
      pool[n] = mixed ^ mixed >> 16;
    }
    multiplier = 0x8b51f9ddu;
#pragma unroll
    for (int n = 0; n < 8; n++) at[n] = hash(pool[n % 4], 0x58f38dedu);
  }

  __device__ __forceinline__ uint64 get_uint64(int n) const { return (uint64)at[2 * n + 1] << 32 | at[2 * n]; }
};

struct Uint128 {
  uint64 high, low;

  __device__ __forceinline__ Uint128 operator+(Uint128 other) const {
    return {high + other.high + (low + other.low < low), low + other.low};
  }

  __device__ __forceinline__ Uint128 operator*(Uint128 other) const {
    return {__umul64hi(low, other.low) + high * other.low + low * other.high, low * other.low};
  }
};

// NumPy's PCG64 (O'Neill, 2014): a 128-bit linear congruential generator with XSL-RR output.
struct Pcg64 {
  Uint128 multiplier{0x2360ed051fc65da4, 0x4385df649fccf645}, increment, state;

  __device__ __forceinline__ explicit Pcg64(const SeedWords& seed) {
    const Uint128 sequence{seed.get_uint64(2), seed.get_uint64(3)};
    increment = sequence + sequence + Uint128{0, 1};
    state = increment + Uint128{seed.get_uint64(0), seed.get_uint64(1)};
    advance_state();
  }

  __device__ __forceinline__ void advance_state() { state = state * multiplier + increment; }

  // Makes this thread's outputs number threadIdx.x, threadIdx.x + THREADS, ... of the stream.
  __device__ __forceinline__ void interleave_threads() {
    advance_state();
    for (int stride = 1; stride < THREADS; stride *= 2) {
      if (threadIdx.x & stride) advance_state();
      increment = increment * multiplier + increment;
      multiplier = multiplier * multiplier;
    }
  }

  __device__ __forceinline__ uint64 get_output() const {
    const uint64 bits = state.high ^ state.low;
    const unsigned rotation = state.high >> 58;
    return bits >> rotation | bits << (-rotation & 63);
  }
};

// MurmurHash3's 32-bit finalizer.
__device__ __forceinline__ unsigned mix_bits(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
  return bits ^ bits >> 16;
}

__device__ __forceinline__ int get_bit_length(long long value) { return 64 - __clzll(value); }

// The element at `index` of the permutation of `row_count` indices that `keys` select.
__device__ __forceinline__ long long apply_feistel_network(long long index, long long row_count, const SeedWords& keys) {
  const int low_bits = get_bit_length(row_count) / 2;
  const unsigned low_mask = (1u << low_bits) - 1, high_count = ((row_count - 1) >> low_bits) + 1;
  unsigned low = index & low_mask, high = index >> low_bits;
  do {
#pragma unroll
    for (int round = 0; round < FEISTEL_ROUNDS; round += 2) {
      high += (uint64)mix_bits(low ^ keys.at[round]) * high_count >> 32;
      if (high >= high_count) high -= high_count;
      low ^= mix_bits(high ^ keys.at[round + 1]) & low_mask;
    }
    index = (long long)high << low_bits | low;
  } while (index >= row_count);
  return index;
}

// Leaves random keys in shared memory, sorted, each with its original index in `index_mask`.
__device__ __forceinline__ void sort_random_keys(int row_count, uint64 index_mask, const SeedWords& seed) {
  uint64* keys = (uint64*)shared_memory;
  const int length = 1 << get_bit_length(row_count - 1);
  Pcg64 generator(seed);
  generator.interleave_threads();
  for (int index = threadIdx.x; index < length; index += THREADS, generator.advance_state())
    keys[index] = index < row_count ? (generator.get_output() & ~index_mask) | index : ~0ull;
  // A bitonic sort.
  for (int run = 2; run <= length; run *= 2)
    for (int stride = run / 2; stride > 0; stride /= 2) {
      __syncthreads();  // the previous pass is written
      for (int pair = threadIdx.x; pair < length / 2; pair += THREADS) {
        const int lower = 2 * pair - (pair & (stride - 1));
        const uint64 first = keys[lower], second = keys[lower + stride];
        if ((first > second) == !(lower & run)) keys[lower] = second, keys[lower + stride] = first;
      }
    }
  __syncthreads();  // the keys are sorted
}

// A row of the grid serves one request. A block takes segments of up to MAX_SORT_SHUFFLE_ROWS indices.
extern "C" __global__ void __launch_bounds__(THREADS, 1) shuffle_rows(const Request* requests) {
  const Request request = requests[blockIdx.y];
  const long long row_count = request.row_count;
  const long long epoch_segments = (row_count + MAX_SORT_SHUFFLE_ROWS - 1) / MAX_SORT_SHUFFLE_ROWS;
  const auto find_segment = [&](long long index) {
    return index / row_count * epoch_segments + index % row_count / MAX_SORT_SHUFFLE_ROWS;
  };
  const long long last_segment = find_segment(request.stop - 1);
  for (long long segment = find_segment(request.start) + blockIdx.x; segment <= last_segment; segment += gridDim.x) {
    const long long epoch = segment / epoch_segments, first = segment % epoch_segments * MAX_SORT_SHUFFLE_ROWS;
    const SeedWords seed(request, epoch);
    const uint64 index_mask = (1ull << get_bit_length(row_count)) - 1;
    const bool is_sorted = row_count <= MAX_SORT_SHUFFLE_ROWS;
    if (is_sorted) sort_random_keys(row_count, index_mask, seed);
    for (long long index = first + threadIdx.x; index < first + MAX_SORT_SHUFFLE_ROWS && index < row_count; index += THREADS) {
      const long long position = epoch * row_count + index;
      if (position < request.start || position >= request.stop) continue;
      const long long shuffled =
          is_sorted ? ((uint64*)shared_memory)[index] & index_mask : apply_feistel_network(index, row_count, seed);
      ((unsigned*)request.output)[position - request.start] =
          request.rows ? ((const unsigned*)request.rows)[shuffled] : request.first_row + shuffled;
    }
    __syncthreads();  // the keys have been read
  }
}
