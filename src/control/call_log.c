// The writer of a Lua rank's call log. Python ranks have theirs in distrun_observer/call_log.py.
#include "control/call_log.h"

#include <signal.h>

#include "base/clock.h"

void call_log_write(const struct call_record *record) {
  struct call_log *log = call_log_of(control.slot);
  uint64_t index = atomic_load_explicit(&log->written, memory_order_relaxed) + 1;
  while (index >= atomic_load_explicit(&log->read, memory_order_acquire) + CALL_LOG_RECORDS &&
         kill(control.shared->supervisor_pid, 0) == 0) {
    nanosleep(&(struct timespec){.tv_nsec = 100 * CLOCK_MICROSECOND}, NULL);
  }
  struct call_record *shared = &log->records[index % CALL_LOG_RECORDS];
  memcpy(shared, record, offsetof(struct call_record, index));
  atomic_store_explicit(&shared->index, index, memory_order_release);
  atomic_store_explicit(&log->written, index, memory_order_relaxed);
}
