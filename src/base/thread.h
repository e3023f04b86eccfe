// Threads of our own.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <string.h>

#include "base/common.h"

// Starts a detached thread that takes no signals, since those are for the script's thread.
static inline bool thread_start(void *(*body)(void *), void *argument, struct problem *problem) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread;
  int error = pthread_create(&thread, NULL, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (error) {
    return problem_set(problem, "cannot start a thread: %s", strerror(error));
  }
  pthread_detach(thread);
  return true;
}
