// Allocations do not overlap, lie in the file at their heap offset, and go back to the system when
// they are freed.
#include <sys/stat.h>
#include <unistd.h>

#include "device/cpu/heap.h"
#include "device/cpu/segment.h"
#include "unit.h"

static void check_and_release(const struct allocation *allocation, char mark) {
  size_t places[] = {0, allocation->bytes / 2, allocation->bytes - 1};
  for (size_t i = 0; i < LENGTH(places); i++) {
    char in_file = 0;
    off_t offset = (off_t)(allocation->heap_offset + places[i]);
    assert_int_equal(pread(segment_descriptor(), &in_file, 1, offset), 1);
    assert_int_equal(in_file, mark);
  }
  heap_release(allocation);
}

static void random_allocations_stay_apart(void **state) {
  static struct allocation live[100];
  uint64_t random = 0;
  for (int step = 0; step < 5000; step++) {
    random = digest_add(random, 1);
    size_t slot = random % LENGTH(live);
    if (live[slot].data) {
      check_and_release(&live[slot], (char)slot);
    }
    size_t bytes = 1 + (random >> 32) % ((size_t)1 << (random >> 8) % 22);
    assert_true(heap_allocate(&live[slot], bytes, &(struct error){0}));
    assert_int_equal((uintptr_t)live[slot].data % CACHE_LINE, 0);
    memset(live[slot].data, (int)slot, bytes);
  }
  for (size_t slot = 0; slot < LENGTH(live); slot++) {
    check_and_release(&live[slot], (char)slot);
  }
}

static void keeps_a_bounded_amount(void **state) {
  struct allocation allocations[40];
  for (size_t i = 0; i < LENGTH(allocations); i++) {
    assert_true(heap_allocate(&allocations[i], SEGMENT_CACHE_BYTES / 16, &(struct error){0}));
  }
  for (size_t i = 0; i < LENGTH(allocations); i++) {
    heap_release(&allocations[i]);
  }
  struct stat file;
  assert_int_equal(fstat(segment_descriptor(), &file), 0);
  assert_in_range(file.st_blocks * 512, 1, SEGMENT_CACHE_BYTES);
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(random_allocations_stay_apart),
                                     cmocka_unit_test(keeps_a_bounded_amount)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
