// What the test doubles of the vendors' libraries share: device memory that the host cannot read,
// streams that run on threads, checks of the rules that callers must keep, and injected faults.
//
// DOUBLE_DEVICES is the number of devices, by default 1.
// DOUBLE_FAULTS is a list like "cuInit=803 ncclReduce=hang@1". With a number, the named function
// does nothing but return that number. With "hang" it never returns, and with "kill" it kills the
// process. With "slow_death=N" too, the process first closes its connections, and dies N ms later.
// A fault applies to the rank after "@", or else to all ranks.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/common.h"

// Ends the process with a message if the caller has broken a rule.
#define RULE(condition, ...) ((condition) ? (void)0 : double_violation(__VA_ARGS__))
_Noreturn void double_violation(const char *format, ...) PRINTF_LIKE(1);

// The number that `name` must return in place of working, or -1.
int double_fault(const char *name);
#define MAY_FAIL()                                                                                 \
  do {                                                                                             \
    int injected = double_fault(__func__);                                                         \
    if (injected >= 0) {                                                                           \
      return injected;                                                                             \
    }                                                                                              \
  } while (0)

// Is called before a slow death.
extern void (*double_close_connections)(void);

// Lets other threads and processes run while we wait for them. `polls` counts the pauses so far.
void double_pause(unsigned *polls);

// The physical device of this thread's context, or -1.
int double_current_device(void);
void double_set_current_device(int device);

#define DOUBLE_DEVICE_BYTES GIB
// Returns NULL when the device is full.
void *double_allocate(size_t bytes);
void double_free(void *pointer);
size_t double_bytes_free(void);
// The address at which the doubles can access a range of device memory. A range that is not device
// memory breaks a rule.
void *double_device_pointer(const void *pointer, size_t bytes, const char *what);

struct double_stream;
struct double_stream *double_new_stream(void);
// Queues a task that runs `body` on a copy of the first `bytes` of `argument`. Tasks run in order.
// Returns the task's number, from 1.
size_t double_enqueue(struct double_stream *stream, void (*body)(void *), const void *argument,
                      size_t bytes);
size_t double_enqueued(struct double_stream *stream);
bool double_has_run(struct double_stream *stream, size_t number);
void double_wait(struct double_stream *stream, size_t number);
