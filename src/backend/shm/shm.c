// The shm backend: collectives over shared memory. Every member publishes its input as a send
// buffer, passes the gate, and pulls what it needs from the other members' send buffers. A member
// writes only its own tensors. A large reduction is sliced: each member reduces one slice, and in a
// second phase the members publish and pull the slices.
#include "backend/backend.h"
#include "backend/shm/send_buffer.h"
#include "backend/shm/window.h"
#include "compute/kernels/kernels.h"
#include "device/cpu/heap.h"

// Slicing takes one more synchronisation, but saves each member from reading every input whole. It
// pays once it saves this many bytes.
#define SLICING_SAVES_BYTES (32 * KIB)
// Two members read as much of each other with slicing as without. But a cache line that both have
// read is slow for its owner to write again, and with slicing each line has one reader.
#define PAIR_SLICING_BYTES (256 * KIB)
#define SLICE_LEAST_BYTES (4 * KIB)
// How large the members' inputs and outputs may be together, and still be found in the cache later.
#define CACHE_BYTES (32 * MIB)

enum phase { PHASE_INPUTS, PHASE_SLICES, PHASE_CLOSING };

struct state {
  enum phase phase;
  size_t slice_bytes; // 0 unless the reduction is sliced
  struct send_buffer send_buffer;
  struct allocation scratch; // holds our slice if we have no output
};
_Static_assert(sizeof(struct state) <= sizeof((struct transfer *)0)->state, "the state must fit");

static struct state *state_of(struct transfer *transfer) { return (struct state *)transfer->state; }

// A member's share of the cache stops shrinking at four members, since each further group of cores
// has a cache of its own.
static size_t bypass_threshold(int size) {
  return CACHE_BYTES / size_min(size_max(2, (size_t)size), 4);
}

static bool bypasses_cache(const struct gate *gate, const struct transfer *transfer) {
  return transfer->input.bytes + transfer->output.bytes >= bypass_threshold(gate->size) &&
         transfer->input.data != transfer->output.data;
}

static size_t slicing_threshold(int size) {
  return size <= 2 ? PAIR_SLICING_BYTES : SLICING_SAVES_BYTES / size_max((size_t)size - 2, 1);
}

static bool slicing_pays(const struct gate *gate, const struct transfer *transfer) {
  size_t bytes = transfer->input.bytes;
  // For two members whose data exceeds the cache, slices would be one more trip through memory.
  return bytes > slicing_threshold(gate->size) &&
         (gate->size > 2 || 2 * bytes < bypass_threshold(gate->size));
}

// Every member decides alike, since the flags are the union of all members' flags.
static size_t choose_slice_bytes(const struct gate *gate, const struct transfer *transfer) {
  size_t bytes = transfer->input.bytes;
  if (!(gate->flags & SEND_BORROWED) ||
      !(gate->flags & SEND_IN_PLACE || slicing_pays(gate, transfer))) {
    return 0;
  }
  size_t even = (bytes + (size_t)gate->size - 1) / (size_t)gate->size;
  return size_round_up(size_max(even, SLICE_LEAST_BYTES), CACHE_LINE);
}

static struct range slice_of(struct transfer *transfer, int member) {
  size_t slice_bytes = state_of(transfer)->slice_bytes;
  size_t begin = size_min((size_t)member * slice_bytes, transfer->input.bytes);
  return (struct range){begin, size_min(begin + slice_bytes, transfer->input.bytes)};
}

// How many members have a slice. Those come first.
static int count_slices(struct transfer *transfer) {
  size_t slice_bytes = state_of(transfer)->slice_bytes;
  return (int)((transfer->input.bytes + slice_bytes - 1) / slice_bytes);
}

// Where our reduced slice goes. It is our send buffer in the second phase.
static struct span own_slice(struct gate *gate, struct transfer *transfer) {
  struct range slice = slice_of(transfer, gate->member);
  size_t bytes = slice.end - slice.begin;
  const struct span *output = &transfer->output;
  if (output->data) {
    bool in_heap = output->heap_offset != DEVICE_NOT_SHARED;
    return (struct span){output->data + slice.begin, bytes,
                         output->heap_offset + (in_heap ? slice.begin : 0)};
  }
  struct allocation *scratch = &state_of(transfer)->scratch;
  struct error error;
  if (!scratch->data && !heap_allocate(scratch, bytes, &error)) {
    gate_fail_here(gate, FAILURE_BACKEND, error.text);
  }
  return (struct span){scratch->data, bytes, scratch->heap_offset};
}

// Reduces the range `wanted` of all inputs into `output`, as far as this round allows.
static void reduce(struct gate *gate, struct transfer *transfer, struct range wanted,
                   char *output) {
  const struct send_buffer *buffer = &state_of(transfer)->send_buffer;
  struct range range = send_buffer_readable(buffer, gate, wanted);
  if (!output || range.begin >= range.end) {
    return;
  }
  const void *inputs[NODE_RANK_LIMIT]; // a library reduces for any larger group
  for (int member = 0; member < gate->size; member++) {
    inputs[member] = member == gate->member ? transfer->input.data + range.begin
                                            : send_buffer_locate(buffer, gate, member, range);
    if (!inputs[member]) {
      return;
    }
  }
  output += range.begin - wanted.begin;
  size_t bytes = range.end - range.begin;
  kernels_reduce(&(struct reduction){.dtype = transfer->dtype,
                                     .op = transfer->op,
                                     .output = output,
                                     .inputs = inputs,
                                     .input_count = gate->size,
                                     .bytes = bytes,
                                     .bypass_cache = bypasses_cache(gate, transfer) &&
                                                     !state_of(transfer)->slice_bytes &&
                                                     output != inputs[gate->member]});
}

// Members start at different offsets. Cache lines that they read at the same moment would stay in
// both cores' caches, which makes the owner's next write several times slower.
static void reduce_whole(struct gate *gate, struct transfer *transfer) {
  size_t bytes = transfer->input.bytes;
  if (gate->flags & SEND_IN_HEAP && transfer->pattern == PATTERN_ALL_REDUCE) {
    size_t start = bytes / CACHE_LINE / (size_t)gate->size * (size_t)gate->member * CACHE_LINE;
    reduce(gate, transfer, (struct range){start, bytes}, transfer->output.data + start);
    bytes = start;
  }
  reduce(gate, transfer, (struct range){0, bytes}, transfer->output.data);
}

// Copies the range `wanted` of a member's send buffer to `target`, as far as this round allows.
static void pull(struct gate *gate, struct transfer *transfer, int member, struct range wanted,
                 char *target) {
  const struct send_buffer *buffer = &state_of(transfer)->send_buffer;
  struct range range = send_buffer_readable(buffer, gate, wanted);
  if (range.begin >= range.end) {
    return;
  }
  const char *source = member == gate->member ? transfer->input.data + range.begin
                                              : send_buffer_locate(buffer, gate, member, range);
  target += range.begin - wanted.begin;
  if (!source || source == target) {
    return;
  }
  if (bypasses_cache(gate, transfer)) {
    kernels_copy_past_cache(target, source, range.end - range.begin);
  } else {
    memcpy(target, source, range.end - range.begin);
  }
}

// Pulls from every member. Each starts with the member after itself, so that they do not all read
// the same member at once.
static void pull_from_all(struct gate *gate, struct transfer *transfer) {
  bool slices = state_of(transfer)->phase == PHASE_SLICES;
  size_t part = transfer->part;
  size_t even_offset = transfer->pattern == PATTERN_ALL_TO_ALL ? (size_t)gate->member * part : 0;
  int sources = slices ? count_slices(transfer) : gate->size;
  int member = gate->member % sources;
  for (int left = sources - (slices && gate->member < sources); left > 0 && !gate->failure;
       left--) {
    member = member + 1 == sources ? 0 : member + 1;
    struct piece piece = {.receive_offset = (size_t)member * part,
                          .receive_bytes = part,
                          .remote_offset = even_offset};
    if (slices) {
      struct range slice = slice_of(transfer, member);
      piece =
          (struct piece){.receive_offset = slice.begin, .receive_bytes = slice.end - slice.begin};
    } else if (transfer->pieces) {
      piece = transfer->pieces[member];
    }
    pull(gate, transfer, member,
         (struct range){piece.remote_offset, piece.remote_offset + piece.receive_bytes},
         transfer->output.data + piece.receive_offset);
  }
}

static void consume_inputs(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  char *output = transfer->output.data;
  size_t own_offset = (size_t)gate->member * transfer->part;
  struct range own_part = {own_offset, own_offset + transfer->part};
  switch (transfer->pattern) {
  case PATTERN_BARRIER:
    break;
  case PATTERN_ALL_REDUCE:
  case PATTERN_REDUCE:
    if (state->send_buffer.round == 0) {
      state->slice_bytes = choose_slice_bytes(gate, transfer);
    }
    if (state->slice_bytes) {
      reduce(gate, transfer, slice_of(transfer, gate->member), own_slice(gate, transfer).data);
    } else {
      reduce_whole(gate, transfer);
    }
    break;
  case PATTERN_REDUCE_SCATTER:
    reduce(gate, transfer, own_part, output);
    break;
  case PATTERN_BROADCAST:
    pull(gate, transfer, transfer->root, (struct range){0, transfer->output.bytes}, output);
    break;
  case PATTERN_SCATTER:
    pull(gate, transfer, transfer->root, own_part, output);
    break;
  default:
    if (output) {
      pull_from_all(gate, transfer);
    }
  }
}

static bool is_read_by_others(const struct gate *gate, const struct transfer *transfer) {
  return gate->size > 1 && (transfer->pattern != PATTERN_GATHER || gate->member != transfer->root);
}

static void publish(struct gate *gate, struct transfer *transfer, const struct call *call) {
  struct state *state = state_of(transfer);
  bool in_place = transfer->pattern == PATTERN_ALL_REDUCE && state->phase == PHASE_INPUTS &&
                  transfer->input.data == transfer->output.data;
  send_buffer_publish(&state->send_buffer, gate, in_place, call);
}

HOT static void shm_start(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  state->phase = PHASE_INPUTS;
  state->slice_bytes = 0;
  state->send_buffer.bytes = is_read_by_others(gate, transfer) ? transfer->input : (struct span){0};
  state->send_buffer.round = 0;
  state->send_buffer.staging.data = NULL;
  state->scratch.data = NULL;
  publish(gate, transfer, transfer->call);
}

static void release(struct state *state) {
  send_buffer_end(&state->send_buffer);
  if (state->scratch.data) {
    heap_release(&state->scratch);
    state->scratch.data = NULL;
  }
}

// After a round's data has been consumed, publishes the next synchronisation if there is one.
static bool publish_next(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  if (gate->flags & SEND_MORE) {
    state->send_buffer.round++;
  } else if (state->phase == PHASE_INPUTS && state->slice_bytes) {
    state->phase = PHASE_SLICES;
    state->send_buffer.bytes = own_slice(gate, transfer);
    state->send_buffer.round = 0;
  } else if (gate->flags & SEND_BORROWED) {
    state->phase = PHASE_CLOSING;
    state->send_buffer.bytes.bytes = 0;
  } else {
    return false;
  }
  publish(gate, transfer, NULL);
  return true;
}

HOT static enum progress shm_poll(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  enum progress progress = PROGRESS_NONE;
  while (!gate->failure && gate_poll(gate)) {
    progress = PROGRESS_SOME;
    if (state->phase == PHASE_INPUTS) {
      consume_inputs(gate, transfer);
    } else if (state->phase == PHASE_SLICES && transfer->output.data) {
      pull_from_all(gate, transfer);
    }
    // Only the members with a slice read every input. If they are few, their windows cost little.
    if (gate->flags & SEND_BORROWED &&
        !(state->slice_bytes && count_slices(transfer) <= WINDOWS_KEPT)) {
      window_trim();
    }
    if (!gate->failure && !publish_next(gate, transfer)) {
      release(state);
      return PROGRESS_DONE;
    }
  }
  return progress;
}

static void shm_cancel(struct gate *gate, struct transfer *transfer) {
  release(state_of(transfer));
  window_close_ended();
}

static bool shm_probe(struct backend_status *status) {
  *status = (struct backend_status){.version = DISTRUN_VERSION};
  return true;
}

static int shm_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  int count = 0;
  bytes[count++] = GATE_LINE_PAYLOAD;
  bytes[count++] = size_max(GATE_LINE_PAYLOAD, gate_buffer_bytes(size));
  bytes[count++] = GATE_CHANNEL_BUFFER_BYTES;
  bytes[count++] = SLICE_LEAST_BYTES * (size_t)size;
  bytes[count++] = SEND_ROUND_BYTES;
  bytes[count++] = bypass_threshold(size) / 2;
  bytes[count++] = slicing_threshold(size);
  return count;
}

const struct backend backend_shm = {
    .name = "shm",
    .device = &device_cpu,
    .is_builtin = true,
    .is_single_node = true,
    .probe = shm_probe,
    .start = shm_start,
    .poll = shm_poll,
    .cancel = shm_cancel,
    .leave_world = window_close_all,
    .algorithm_thresholds = shm_thresholds,
};
