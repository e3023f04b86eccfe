// The fast path of a small blocking collective, whose cost is mostly instructions. It publishes
// exactly what shm.c would, so the members need not agree on taking it. If the other members do not
// come soon, or anything is unusual, the fast path gives up without changing the gate's state, and
// the caller makes the same call on the full path. The full path then publishes the same line
// again, which readers cannot tell from the first time.
#pragma once

#include "backend/shm/send_buffer.h"
#include "compute/kernels/kernels.h"
#include "control/backoff.h"

// The largest group that takes the fast path. In a larger one, waiting outweighs the instructions.
#define FAST_PATH_MEMBERS 64

// One call on the fast path. Its input and output are equal or do not overlap. `part` is the bytes
// for or from each member.
struct fast_path_call {
  enum pattern pattern;
  struct call call;
  const char *input; // NULL if this member sends nothing
  char *output;      // NULL if this member receives nothing
  size_t input_bytes, part;
};

// Calling memcpy costs more than moving so few bytes.
SPECIALISED void fast_path_copy(char *target, const char *source, size_t bytes) {
  if (bytes >= 4 && bytes <= 8) {
    memcpy(target, source, 4);
    memcpy(target + bytes - 4, source + bytes - 4, 4);
  } else if (bytes > 0) {
    memcpy(target, source, bytes);
  }
}

// Whether every other member has come with the same call, and with its data in the gate.
SPECIALISED bool fast_path_wait(const struct gate *gate, uint32_t sync_seq, const struct call *call,
                                struct backoff *backoff) {
  static uint64_t no_yields_until;
  for (int member = 0; member < gate->size; member++) {
    const struct gate_line *line = &gate->line_pairs[member].lines[sync_seq & 1];
    if (member == gate->member) {
      continue;
    }
    while (atomic_load_explicit(&line->sync_seq, memory_order_acquire) != sync_seq) {
      if (!backoff_pause(backoff, NULL, &no_yields_until)) {
        return false;
      }
    }
    if (line->flags & ~(uint32_t)SEND_BUFFERED || !call_equals(&line->call, call)) {
      return false;
    }
  }
  return atomic_load_explicit(&gate->area->failed_at, memory_order_acquire) == 0;
}

SPECIALISED const char *fast_path_source(const struct gate *gate, const struct fast_path_call *job,
                                         int member) {
  const struct gate_line *line = gate_line(gate, member);
  return member == gate->member ? job->input
         : line->flags          ? gate_buffer(gate, member)
                                : line->payload;
}

SPECIALISED void fast_path_consume(const struct gate *gate, const struct fast_path_call *job) {
  bool cuts_input = job->pattern == PATTERN_REDUCE_SCATTER || job->pattern == PATTERN_ALL_TO_ALL;
  size_t offset = cuts_input ? (size_t)gate->member * job->part : 0;
  if (job->pattern == PATTERN_BROADCAST) {
    fast_path_copy(job->output, fast_path_source(gate, job, job->call.root), job->part);
  } else if (job->pattern == PATTERN_ALL_GATHER || job->pattern == PATTERN_ALL_TO_ALL) {
    for (int member = 0; member < gate->size; member++) {
      fast_path_copy(job->output + (size_t)member * job->part,
                     fast_path_source(gate, job, member) + offset, job->part);
    }
  } else {
    const void *inputs[FAST_PATH_MEMBERS];
    for (int member = 0; member < gate->size; member++) {
      inputs[member] = fast_path_source(gate, job, member) + offset;
    }
    kernels_reduce(&(struct reduction){.dtype = job->call.dtype,
                                       .op = job->call.op,
                                       .output = job->output,
                                       .inputs = inputs,
                                       .input_count = gate->size,
                                       .bytes = job->part});
  }
}

// The gate must be attached and idle. Returns false if the call has not been made.
SPECIALISED bool fast_path_run(struct gate *gate, const struct fast_path_call *job) {
  size_t bytes = job->input ? job->input_bytes : 0;
  bool is_buffered = bytes > GATE_LINE_PAYLOAD;
  if (job->input_bytes > size_max(GATE_LINE_PAYLOAD, gate->buffer_bytes)) {
    return false;
  }
  uint32_t sync_seq = gate->sync_seq + 1;
  struct gate_line *line = &gate->line_pairs[gate->member].lines[sync_seq & 1];
  fast_path_copy(is_buffered ? gate_next_buffer(gate) : line->payload, job->input, bytes);
  line->flags = is_buffered ? SEND_BUFFERED : 0;
  line->call = job->call;
  atomic_store_explicit(&line->sync_seq, sync_seq, memory_order_release);
  struct backoff backoff = {0};
  bool have_met = fast_path_wait(gate, sync_seq, &job->call, &backoff);
  backoff_end(&backoff);
  if (!have_met) {
    return false;
  }
  gate->sync_seq = sync_seq;
  gate->sequence++;
  gate_prefetch_for_write(&gate->line_pairs[gate->member].lines[~sync_seq & 1]);
  if (job->output) {
    fast_path_consume(gate, job);
  }
  for (size_t at = 0; is_buffered && at < bytes; at += CACHE_LINE) {
    gate_prefetch_for_write(gate_next_buffer(gate) + at);
  }
  atomic_thread_fence(memory_order_seq_cst);
  gate_wake_members(gate);
  return true;
}
