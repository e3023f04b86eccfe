// Measuring what the ranks do, without asking them.
#include "supervisor/rank_activity.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "supervisor/job.h"
#include "supervisor/python_process.h"

#define LINE_LIMIT 500

static uint64_t last_activity;

// A wrapper such as a shell script only waits, so the rank's Python process is measured instead.
static pid_t working_pid(const struct rank *rank) {
  pid_t python = python_main_pid(rank);
  return python ? python : rank->pid;
}

// Its pid is 0 if the process has ended.
static struct cpu_sample sample_cpu(const struct rank *rank) {
  pid_t pid = working_pid(rank);
  clockid_t clock;
  struct timespec used;
  if (!rank->pid || clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) != 0) {
    return (struct cpu_sample){0};
  }
  return (struct cpu_sample){pid, clock_now(),
                             (uint64_t)used.tv_sec * CLOCK_SECOND + (uint64_t)used.tv_nsec};
}

void activity_tick(void) {
  static uint64_t next_sample;
  if (clock_now() < next_sample) {
    return;
  }
  next_sample = clock_now() + CLOCK_SECOND;
  for (int slot = 0; slot < job.announced; slot++) {
    struct rank *rank = &job.ranks[slot];
    rank->cpu_samples[0] = rank->cpu_samples[1];
    rank->cpu_samples[1] = sample_cpu(rank);
  }
}

long long activity_cpu_percent(const struct rank *rank) {
  struct cpu_sample now = sample_cpu(rank);
  if (!now.pid) {
    return MESSAGE_NONE;
  }
  struct cpu_sample before = {now.pid, rank->started_at, 0};
  for (int i = 1; i >= 0; i--) {
    before = rank->cpu_samples[i].pid == now.pid ? rank->cpu_samples[i] : before;
  }
  return (long long)(100 * (now.used - before.used) / size_max(now.time - before.time, 1));
}

long long activity_resident_bytes(const struct rank *rank) {
  char text[128];
  text_format(text, sizeof text, "/proc/%d/statm", working_pid(rank));
  FILE *file = rank->pid ? fopen(text, "re") : NULL;
  if (!file) {
    return MESSAGE_NONE;
  }
  const char *second = fgets(text, sizeof text, file) ? strchr(text, ' ') : NULL;
  (void)fclose(file);
  return second ? strtoll(second, NULL, 10) * sysconf(_SC_PAGESIZE) : MESSAGE_NONE;
}

static const struct output *latest_output(const struct rank *rank) {
  return &rank->outputs[rank->outputs[1].written_at > rank->outputs[0].written_at];
}

long long activity_silent_ms(const struct rank *rank) {
  uint64_t since = latest_output(rank)->written_at; // It is 0 if we do not see the rank's output.
  return since ? (long long)((clock_now() - since) / CLOCK_MILLISECOND) : MESSAGE_NONE;
}

static bool is_line_end(char byte) { return byte == '\n' || byte == '\r'; }

struct field activity_last_line(const struct rank *rank) {
  const struct buffer *tail = &latest_output(rank)->tail;
  size_t end = tail->length;
  while (end > 0 && is_line_end(tail->data[end - 1])) {
    end--;
  }
  size_t start = end;
  while (start > 0 && end - start < LINE_LIMIT && !is_line_end(tail->data[start - 1])) {
    start--;
  }
  return end > 0 ? field_of(tail->data + start, end - start) : field_of_text(NULL);
}

void activity_note(void) { last_activity = clock_now(); }

uint64_t activity_idle_for(void) {
  static uint64_t last_calls;
  uint64_t calls = 0;
  for (int slot = 0; slot < job.announced; slot++) {
    calls += control.shared->ranks[slot].last_call.calls;
    last_activity = size_max(last_activity, latest_output(&job.ranks[slot])->written_at);
  }
  // Ranks that wait for a slow reader of their output are not at fault.
  if (calls != last_calls || output_is_behind()) {
    last_calls = calls;
    last_activity = clock_now();
  }
  return clock_now() - last_activity;
}
