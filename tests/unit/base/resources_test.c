// Limits are read from both versions of control groups, here from the trees under roots/.
#include "base/resources.h"
#include "unit.h"

static void finds_the_limits_of_a_group_or_its_ancestors(void **state) {
  static const char *const roots[] = {"tests/unit/base/roots/unified",
                                      "tests/unit/base/roots/legacy"};
  for (size_t i = 0; i < LENGTH(roots); i++) {
    resources_set_root(roots[i]);
    assert_int_equal(resources_memory_headroom().bytes, 1000 - 700 + 100 + 50);
    assert_int_equal(resources_usable_cores(), 1);
  }
}

static void falls_back_on_the_machine(void **state) {
  resources_set_root("tests/unit/base/roots/unlimited");
  assert_int_equal(resources_memory_headroom().bytes, 4 * GIB);
  int cpus[RESOURCES_CPU_LIMIT];
  assert_int_equal(resources_usable_cores(), resources_allowed_cpus(cpus));
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(finds_the_limits_of_a_group_or_its_ancestors),
                                     cmocka_unit_test(falls_back_on_the_machine)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
