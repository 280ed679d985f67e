// Activations whose rows are picked from a matrix. Hopper's TMA cannot gather, so both main loops use cp.async.
#pragma once
#include "shared_tile.cuh"

struct GatheredRows {
  static constexpr int SEGMENT_BYTES = 128, SEGMENT_CHUNKS = SEGMENT_BYTES / CHUNK_BYTES;

  const char* values;
  const u32* rows;  // [count]: which of the matrix's each is
  u32 stride;
  int row_bytes, count;

  DEVICE const char* row(u32 index, const char* from) const { return from + (u64)__ldg(rows + index) * stride; }

  // Copies SEGMENTS segments from `offset` on of the rows from `first` to `last`, with zeros past a row's end.
  // `place(line, segment, chunk)` is in shared memory, and `thread` counts the COPIERS that call this.
  //
  // The tile's other lines keep what they held. No sum that is stored depends on them.
  template <int SEGMENTS, int COPIERS, typename Place>
  DEVICE void copy(int first, int last, int offset, u32 thread, Place place) const {
    constexpr int AT_ONCE = COPIERS / SEGMENT_CHUNKS, BATCH = BLOCK_M > 2 * AT_ONCE ? 4 : BLOCK_M > AT_ONCE ? 2 : 1;
    const u32 chunk = thread % SEGMENT_CHUNKS, lines = min(BLOCK_M, last - first);
    const int left = row_bytes - offset;
    const char* corner = values + (offset + chunk * CHUNK_BYTES);
    u32 line = thread / SEGMENT_CHUNKS;
    if (left >= SEGMENTS * SEGMENT_BYTES) {
#pragma unroll 1
      for (; line < lines; line += BATCH * AT_ONCE) {
        const char* sources[BATCH];  // Their loads are in flight together.
        UNROLL for (int i = 0; i < BATCH; i++) sources[i] = row(first + min(line + i * AT_ONCE, lines - 1), corner);
        UNROLL for (int i = 0; i < BATCH; i++) {
          const u32 own = line + i * AT_ONCE;
          UNROLL for (int s = 0; s < SEGMENTS; s++) {
            if (i == 0 || own < lines) copy_async(place(own, s, chunk), sources[i] + s * SEGMENT_BYTES);
          }
        }
      }
    }
#pragma unroll 1
    for (; line < lines; line += AT_ONCE) {  // Only the end of K pays for padded copies, which take more instructions.
      const char* source = row(first + line, corner);
#pragma unroll 1
      for (int s = 0; s < SEGMENTS; s++) {
        const int bytes = max(0, min(CHUNK_BYTES, left - (int)chunk * CHUNK_BYTES - s * SEGMENT_BYTES));
        copy_async_padded(place(line, s, chunk), source + s * SEGMENT_BYTES, bytes);
      }
    }
  }
};
