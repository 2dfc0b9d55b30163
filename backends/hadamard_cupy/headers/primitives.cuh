// Vectors, asynchronous copies, tensor-core instructions and the grid barrier.
// The module defines `real`, THREADS, SCRATCH_OFFSET, TF32_PRODUCTS and `Job` before this header.

extern __shared__ __align__(16) char shared_memory[];

// Shared memory that a task may overwrite. The caller puts a barrier between two tasks that use it.
__device__ __forceinline__ real* get_scratch() { return (real*)(shared_memory + SCRATCH_OFFSET); }

__host__ __device__ constexpr int ceil_div(int length, int size) { return (length + size - 1) / size; }

// The widest copy, of 4, 8 or 16 bytes, that divides `byte_count`.
__host__ __device__ constexpr int get_copy_size(int byte_count) {
  return byte_count % 16 == 0 ? 16 : byte_count % 8 == 0 ? 8 : 4;
}

// Unlike fmax and fmin, these propagate a NaN.
template <class T> __device__ __forceinline__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ __forceinline__ T minimum(T a, T b) { return a < b || a != a ? a : b; }

// LENGTH consecutive elements. The alignment lets the compiler use 8-byte and 16-byte accesses.
template <class T, int LENGTH>
struct alignas(LENGTH * sizeof(T) < 16 ? LENGTH * sizeof(T) : 16) Vector { T at[LENGTH]; };

template <int LENGTH, class T>
__device__ __forceinline__ Vector<T, LENGTH> load_vector(const T* address) {
  return *(const Vector<T, LENGTH>*)address;
}

template <int LENGTH, class T>
__device__ __forceinline__ void store_vector(T* address, const Vector<T, LENGTH>& values) {
  *(Vector<T, LENGTH>*)address = values;
}

#ifdef __CUDA_ARCH__  // A CPU emulator provides its own definitions of everything in this section.

// These select the load and store instructions of one address space instead of the generic ones.
#define ASSUME_GLOBAL(pointer) __builtin_assume(__isGlobal(pointer))
#define ASSUME_SHARED(pointer) __builtin_assume(__isShared(pointer))

// Every task's addresses are invariant in the loop over steps. Hoisted out of it, they would exceed
// the registers, so these two hide the values from which they are computed.
#define MAKE_OPAQUE(pointer) asm volatile("" : "+l"(pointer))
__device__ __forceinline__ unsigned get_thread() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < THREADS);
  return index;
}

#if __CUDA_ARCH__ >= 800
// One instruction, where the template needs four dependent ones.
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

// Starts to copy BYTES (4, 8 or 16) from global to shared memory. Writes zeros unless `is_valid`.
template <int BYTES>
__device__ __forceinline__ void copy_async(void* target, const void* source, bool is_valid) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(target), size = is_valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(source), "r"(size) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(address), "l"(source), "n"(BYTES), "r"(size) : "memory");
#else
  typedef Vector<unsigned, BYTES / 4> Words;
  *(Words*)target = is_valid ? *(const Words*)source : Words{};
#endif
}

// Makes one group of the copies that this thread has started since the last call.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the last PENDING of this thread's groups. Other threads also need a barrier.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// `sums` += `a` x `b` for a 16 x 8 x 8 product. Lane 4 * g + t of the warp holds:
//   a[n]:    row g + 8 * (n % 2), depth t + 4 * (n / 2)
//   b[n]:    depth t + 4 * n, column g
//   sums[n]: row g + 8 * (n / 2), column 2 * t + n % 2
__device__ __forceinline__ void multiply_add_tf32(float* sums, const float* a, const float* b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
#endif
}

__device__ __forceinline__ void increment_with_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(counter) : "memory");
}

// Spins until `*counter` reaches `expected`, modulo 2^32. The launch must be cooperative.
__device__ __forceinline__ void wait_with_acquire(const unsigned* counter, unsigned expected) {
  unsigned value;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  while ((int)(value - expected) < 0);
}

#endif

// Rounds to the nearest value that has TF32's 10 fraction bits. A NaN stays a NaN.
__device__ __forceinline__ float round_to_tf32(float value) {
#if __CUDA_ARCH__ >= 900
  unsigned bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
#else
  // Adds half a unit in the last TF32 place. An integer addition would carry a NaN into zero.
  const float leading_bit = __uint_as_float(__float_as_uint(value) & 0xff800000);
  return __uint_as_float(__float_as_uint(leading_bit * 0x1p-11f + value) & 0xffffe000);
#endif
}

// A barrier for the BLOCK_COUNT blocks of one job. Work between `arrive` and `wait` hides latency.
template <int BLOCK_COUNT>
struct GridBarrier {
  unsigned* counter;  // of arrivals; 0 at the launch
  unsigned expected;

  __device__ __forceinline__ void arrive() {
    if constexpr (BLOCK_COUNT > 1) {
      __syncthreads();  // the block's writes precede the release
      expected += BLOCK_COUNT;
      if (get_thread() == THREADS - 1) increment_with_release(counter);
    }
  }

  __device__ __forceinline__ void wait() const {
    if (BLOCK_COUNT > 1 && get_thread() == THREADS - 1) wait_with_acquire(counter, expected);
    __syncthreads();  // the acquire precedes the block's reads
  }
};

// Starts to copy `byte_count` bytes, which is at most MAX_BYTES, in copies of COPY_SIZE bytes.
template <int MAX_BYTES, int COPY_SIZE>
__device__ __forceinline__ void stage_array(void* target, const void* source, int byte_count) {
#pragma unroll
  for (int first = 0; first < MAX_BYTES; first += THREADS * COPY_SIZE) {
    const unsigned offset = first + get_thread() * COPY_SIZE;
    if (offset < byte_count) copy_async<COPY_SIZE>((char*)target + offset, (const char*)source + offset, true);
  }
}

// Copies this block's part of `byte_count` bytes, which `block_count` blocks copy together.
template <int COPY_SIZE>
__device__ __forceinline__ void copy_array(
    void* target, const void* source, long long byte_count, int block_index, int block_count) {
  typedef Vector<unsigned, COPY_SIZE / 4> Words;
#pragma unroll 1
  for (long long index = block_index * THREADS + get_thread(); index < byte_count / COPY_SIZE;
       index += block_count * THREADS)
    ((Words*)target)[index] = ((const Words*)source)[index];
}
