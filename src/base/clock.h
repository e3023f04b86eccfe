// Monotonic time in nanoseconds, comparable between the processes of a node.
#pragma once

#include <stdint.h>
#include <time.h>

#define CLOCK_MICROSECOND UINT64_C(1000)
#define CLOCK_MILLISECOND UINT64_C(1000000)
#define CLOCK_SECOND UINT64_C(1000000000)
#define CLOCK_NEVER UINT64_MAX

static inline uint64_t clock_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * CLOCK_SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t clock_add(uint64_t time, uint64_t span) {
  return span > CLOCK_NEVER - time ? CLOCK_NEVER : time + span;
}

static inline uint64_t clock_from_seconds(double seconds) {
  if (seconds >= 1e10) {
    return CLOCK_NEVER;
  }
  return seconds > 0 ? (uint64_t)(seconds * 1e9) : 0;
}

static inline struct timespec clock_timespec(uint64_t time) {
  return (struct timespec){(time_t)(time / CLOCK_SECOND), (long)(time % CLOCK_SECOND)};
}
