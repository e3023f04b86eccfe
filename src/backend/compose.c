// Composes the reductions that a library lacks. An average is a sum and a division. Any other
// reduction is made in parts: each member receives one part of every input, reduces those parts in
// rank order with our kernels, and sends the result to the members that need it.
#include "backend/compose.h"

#include <stdlib.h>

#include "compute/kernels/kernels.h"
#include "device/accelerator.h"

// Device data is reduced on the host, in steps that take about this much for all inputs together.
#define HOST_BUFFER_BYTES (8 * MIB)

SPECIALISED void divide(enum dtype dtype, void *data, size_t count, int divisor) {
  for (size_t i = 0; i < count; i++) {
    element_store(dtype, data, i,
                  element_finish(dtype, OP_AVG, element_load(dtype, data, i), divisor));
  }
}

// If there is only one input, it is the output itself, and is only divided.
static void reduce_on_host(struct reduction job, int divisor) {
  bool divides = job.op == OP_AVG && (job.input_count == 1 || job.input_count != divisor);
  size_t count = job.bytes / dtype_size(job.dtype);
  if (divides) {
    job.op = OP_SUM;
  }
  if (job.input_count > 1) {
    kernels_reduce(&job);
  }
  if (divides && job.dtype == DTYPE_F32) { // the common dtype gets a specialised loop
    divide(DTYPE_F32, job.output, count, divisor);
  } else if (divides) {
    divide(job.dtype, job.output, count, divisor);
  }
}

static bool reduce(const struct composer *composer, struct reduction job, struct error *error) {
  if (!composer->device->accelerator) {
    reduce_on_host(job, composer->divisor);
    return true;
  }
  size_t count = (size_t)job.input_count;
  size_t room = size_round_up(size_min(job.bytes, HOST_BUFFER_BYTES / count), CACHE_LINE);
  char *host = memory_zeroed(count, room);
  const void **inputs = memory_zeroed(count, sizeof *inputs);
  bool ok = true;
  for (size_t done = 0; ok && done < job.bytes; done += room) {
    struct reduction step = {job.dtype, job.op,          host,
                             inputs,    job.input_count, size_min(room, job.bytes - done)};
    for (size_t i = 0; ok && i < count; i++) {
      inputs[i] = host + i * room;
      ok = accelerator_download(host + i * room, (const char *)job.inputs[i] + done, step.bytes,
                                error);
    }
    if (ok) {
      reduce_on_host(step, composer->divisor);
      ok = accelerator_upload((char *)job.output + done, host, step.bytes, error);
    }
  }
  free(inputs);
  free(host);
  return ok && accelerator_synchronize(error);
}

// The part of our input that `member` reduces, as a piece to send to that member.
static struct piece part_of(const struct operation *operation, int size, int member) {
  bool is_cut = operation->pattern == PATTERN_REDUCE_SCATTER;
  size_t each = is_cut ? operation->count : (operation->count + (size_t)size - 1) / (size_t)size;
  size_t whole = operation->count * (is_cut ? (size_t)size : 1);
  size_t first = size_min((size_t)member * each, whole);
  size_t width = dtype_size(operation->dtype);
  return (struct piece){first * width, size_min(each, whole - first) * width};
}

static bool distribute_result(const struct composer *composer, const struct operation *operation,
                              const char *result, struct piece *pieces, struct error *error) {
  bool is_for_all = operation->pattern == PATTERN_ALL_REDUCE;
  size_t own_bytes = part_of(operation, composer->size, composer->member).send_bytes;
  for (int peer = 0; peer < composer->size; peer++) {
    struct piece part = part_of(operation, composer->size, peer);
    pieces[peer] = (struct piece){.receive_offset = part.send_offset};
    if (is_for_all || peer == operation->root) {
      pieces[peer].send_bytes = own_bytes;
    }
    if (is_for_all || composer->member == operation->root) {
      pieces[peer].receive_bytes = part.send_bytes;
    }
  }
  pieces[composer->member] = (struct piece){0};
  return composer->exchange(composer->context, result, operation->output, pieces, error);
}

static bool run_in_parts(const struct composer *composer, const struct operation *operation,
                         char *scratch, struct error *error) {
  int size = composer->size;
  struct piece own = part_of(operation, size, composer->member);
  struct piece *pieces = memory_zeroed((size_t)size, sizeof *pieces);
  const void **inputs = memory_zeroed((size_t)size, sizeof *inputs);
  for (int peer = 0; peer < size; peer++) {
    pieces[peer] = part_of(operation, size, peer);
    pieces[peer].receive_offset = (size_t)peer * own.send_bytes;
    pieces[peer].receive_bytes = own.send_bytes;
    inputs[peer] = scratch + pieces[peer].receive_offset;
  }
  pieces[composer->member] = (struct piece){0};
  inputs[composer->member] = (const char *)operation->input + own.send_offset;
  bool stays = operation->pattern == PATTERN_REDUCE_SCATTER;
  bool takes_result = operation->pattern != PATTERN_REDUCE || operation->root == composer->member;
  char *result = takes_result ? (char *)operation->output + (stays ? 0 : own.send_offset)
                              : scratch + (size_t)composer->member * own.send_bytes;
  struct reduction job = {operation->dtype, operation->op, result, inputs, size, own.send_bytes};
  bool done = composer->exchange(composer->context, operation->input, scratch, pieces, error) &&
              (own.send_bytes == 0 || reduce(composer, job, error)) &&
              (stays || distribute_result(composer, operation, result, pieces, error));
  free(inputs);
  free(pieces);
  return done;
}

static bool run_whole(const struct composer *composer, struct operation operation, char *scratch,
                      struct error *error) {
  bool divides = operation.op == OP_AVG &&
                 (operation.pattern != PATTERN_REDUCE || operation.root == composer->member);
  if (operation.op == OP_AVG) {
    operation.op = OP_SUM;
  }
  if (!operation.output) {
    operation.output = scratch;
  }
  struct reduction division = {operation.dtype,
                               OP_AVG,
                               operation.output,
                               (const void *[]){operation.output},
                               1,
                               operation.count * dtype_size(operation.dtype)};
  return composer->run(composer->context, &operation, error) &&
         (!divides || reduce(composer, division, error));
}

static bool is_reduction(const struct operation *operation) {
  return operation->pattern != PATTERN_BROADCAST && operation->pattern != PATTERN_ALL_GATHER;
}

bool compose_is_needed(compose_reduces *reduces, const struct operation *operation) {
  return reduces && is_reduction(operation) && operation->count > 0 &&
         (!operation->output || !reduces(operation->pattern, operation->dtype, operation->op));
}

bool compose_is_in_parts(compose_reduces *reduces, const struct operation *operation) {
  enum op op = operation->op == OP_AVG ? OP_SUM : operation->op;
  return is_reduction(operation) && !reduces(operation->pattern, operation->dtype, op);
}

bool compose_run(const struct composer *composer, const struct operation *operation,
                 struct error *error) {
  if (!compose_is_needed(composer->reduces, operation)) {
    return composer->run(composer->context, operation, error);
  }
  size_t bytes = operation->count * dtype_size(operation->dtype);
  if (composer->size == 1) {
    return operation->input == operation->output ||
           (composer->device->copy(operation->output, operation->input, bytes, error) &&
            (!composer->device->accelerator || accelerator_synchronize(error)));
  }
  bool is_whole = !compose_is_in_parts(composer->reduces, operation);
  size_t needed = 0;
  if (!is_whole) {
    needed = part_of(operation, composer->size, 0).send_bytes * (size_t)composer->size;
  } else if (!operation->output) {
    needed = bytes;
  }
  struct allocation scratch = {0};
  if (needed > 0 && !composer->device->allocate(&scratch, needed, error)) {
    return false;
  }
  // The scratch memory may come from the cache, so work on the main stream may still be using it.
  bool done = (!composer->device->accelerator || accelerator_synchronize(error)) &&
              (is_whole ? run_whole(composer, *operation, scratch.data, error)
                        : run_in_parts(composer, operation, scratch.data, error));
  if (needed > 0) {
    composer->device->release(&scratch);
  }
  return done;
}
