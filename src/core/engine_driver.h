// What engine.c shares with engine_cancel.c, which takes the driver's place while it cancels.
#pragma once

#include <pthread.h>

#include "core/request.h"

// The driver holds this lock, even through long copies. So engine_submit does not take it, and puts
// requests into the inbox instead.
extern pthread_mutex_t engine_driver_lock;

// These need the lock.
extern LIST_HEAD(call_queues, call_queue) engine_active_queues; // the queues that have requests
void engine_drain_inbox(void);
bool engine_advance_queue(struct call_queue *queue);
void engine_dequeue(struct call_queue *queue, struct request *request);
// Takes a request that has left its queue.
void engine_finish(struct request *request);

// Runs the watchdog, and tries all work once more. Returns 0 if anything has moved, and otherwise
// the time at which to do this again. `awaited` is NULL unless the script's thread waits for it.
// With `is_one_of_many`, any other request may end that wait too. The lock must not be held.
uint64_t engine_check_wait(struct request *awaited, struct request *direct, bool is_one_of_many);
void engine_wake_background(void);
