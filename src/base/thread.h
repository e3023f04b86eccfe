// Starts distrun's own threads.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "base/common.h"

// Starts a detached thread with all signals blocked, because the script's thread must get them.
static inline bool thread_start(void *(*body)(void *), void *argument, struct error *error) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  int error_number = pthread_create(&thread, NULL, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (error_number) {
    return error_set(error, "cannot start a thread: %s", strerror(error_number));
  }
  pthread_detach(thread);
  return true;
}
