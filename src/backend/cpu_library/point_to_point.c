// Collectives that are made of a library's sends and receives.
//
// An all_reduce cuts the data into a block for each member. In its first half, a reduce_scatter,
// each member comes to hold the result for its own block. Its second half is an all_gather, which
// takes the same steps backwards. A broadcast passes down a tree.
#include "backend/cpu_library/point_to_point.h"

#include <stdlib.h>
#include <string.h>

#include "device/device.h"

#define SEGMENTS_IN_FLIGHT 2
#define CHILD_LIMIT 31

// Consecutive blocks. The last block of the data is followed by the first.
struct blocks {
  int first, count;
};

// In one step, a member sends some blocks to one peer, and receives others from a second peer.
struct step {
  int to, from;
  struct blocks sent, received;
};

struct tree {
  int parent; // -1 at the root
  int children[CHILD_LIMIT];
  int child_count;
};

// The data of an all_reduce or an all_gather.
struct collective {
  const struct point_to_point *self;
  size_t *offsets; // where each block begins, and then where the last one ends
  char *output;
  // Only a reduction has these.
  const struct operation *reduction;
  cpu_library_combine *combine;
  const char *input;
  char *scratch; // room for the segments in flight
};

// The bytes of some blocks that have not been posted yet.
struct cursor {
  size_t offset, left;
};

struct segment {
  void *message; // NULL unless the segment is in flight
  size_t offset, bytes;
};

static int member_at(const struct point_to_point *self, int distance) {
  return ((self->member + distance) % self->size + self->size) % self->size;
}

static int count_steps(const struct point_to_point *self) {
  if (self->uses_ring) {
    return self->size - 1;
  }
  int count = 0;
  for (int held = self->size; held > 1; held = (held + 1) / 2) {
    count++;
  }
  return count;
}

// Without a ring, a member holds partial results for a run of blocks that starts with its own. Each
// step halves that run: the member sends the far half to the member whose run starts there.
static struct step reduce_scatter_step(const struct point_to_point *self, int index) {
  if (self->uses_ring) {
    return (struct step){member_at(self, 1),
                         member_at(self, -1),
                         {member_at(self, -1 - index), 1},
                         {member_at(self, -2 - index), 1}};
  }
  int held = self->size;
  for (int i = 0; i < index; i++) {
    held = (held + 1) / 2;
  }
  int kept = (held + 1) / 2;
  return (struct step){member_at(self, kept),
                       member_at(self, -kept),
                       {member_at(self, kept), held - kept},
                       {self->member, held - kept}};
}

static struct step all_gather_step(const struct point_to_point *self, int index) {
  struct step forwards = reduce_scatter_step(self, count_steps(self) - 1 - index);
  return (struct step){forwards.from, forwards.to, forwards.received, forwards.sent};
}

// The tree is a chain along the ring, or else a binomial tree.
static struct tree make_tree(const struct point_to_point *self, int root) {
  int place = member_at(self, -root);
  struct tree tree = {.parent = -1};
  if (self->uses_ring) {
    tree.parent = place > 0 ? member_at(self, -1) : -1;
    if (place + 1 < self->size) {
      tree.children[tree.child_count++] = member_at(self, 1);
    }
    return tree;
  }
  for (int distance = 1; distance < self->size; distance *= 2) {
    if (distance <= place) {
      tree.parent = member_at(self, -distance);
    } else if (place + distance < self->size) {
      tree.children[tree.child_count++] = member_at(self, distance);
    }
  }
  return tree;
}

// A chain is fast only if there are enough segments to keep all its links busy.
bool point_to_point_prefers_ring(enum pattern pattern, int size, size_t bytes) {
  size_t share = bytes / (size_t)size;
  return size == 2 || share >= (pattern == PATTERN_BROADCAST ? POINT_TO_POINT_SEGMENT_BYTES
                                                             : POINT_TO_POINT_RING_BLOCK_BYTES);
}

void point_to_point_mark_peers(const struct point_to_point *self, enum pattern pattern, int root,
                               bool *is_peer) {
  if (pattern == PATTERN_BROADCAST) {
    struct tree tree = make_tree(self, root);
    if (tree.parent >= 0) {
      is_peer[tree.parent] = true;
    }
    for (int i = 0; i < tree.child_count; i++) {
      is_peer[tree.children[i]] = true;
    }
    return;
  }
  for (int index = count_steps(self) - 1; index >= 0; index--) {
    struct step step = reduce_scatter_step(self, index);
    is_peer[step.to] = is_peer[step.from] = true;
  }
}

// An empty message is not sent, and leaves `message` NULL.
static bool post(const struct point_to_point *self, enum cpu_library_direction direction, int peer,
                 const char *data, size_t bytes, void **message, struct error *error) {
  *message = NULL;
  return bytes == 0 || self->pairs->post(self->communicator, direction, peer, self->tag,
                                         (void *)data, bytes, message, error);
}

static bool finish(const struct point_to_point *self, void **message, struct error *error) {
  void *posted = *message;
  *message = NULL;
  return !posted || self->pairs->wait(self->communicator, posted, error);
}

static struct cursor cursor_at(const struct collective *job, struct blocks blocks) {
  int size = job->self->size;
  int end = blocks.first + blocks.count;
  size_t end_offset =
      end <= size ? job->offsets[end] : job->offsets[size] + job->offsets[end - size];
  return (struct cursor){job->offsets[blocks.first], end_offset - job->offsets[blocks.first]};
}

// The segment is empty if no bytes are left.
static struct segment take_segment(const struct collective *job, struct cursor *cursor,
                                   size_t limit) {
  size_t total = job->offsets[job->self->size];
  size_t offset = cursor->offset == total ? 0 : cursor->offset;
  size_t bytes = size_min(size_min(cursor->left, limit), total - offset);
  *cursor = (struct cursor){offset + bytes, cursor->left - bytes};
  return (struct segment){NULL, offset, bytes};
}

static bool post_sends(const struct collective *job, struct step step, const char *source,
                       size_t limit, struct buffer *messages, struct error *error) {
  bool ok = true;
  for (struct cursor cursor = cursor_at(job, step.sent); ok && cursor.left > 0;) {
    struct segment segment = take_segment(job, &cursor, limit);
    ok = post(job->self, CPU_LIBRARY_SEND, step.to, source + segment.offset, segment.bytes,
              &segment.message, error);
    buffer_append(messages, &segment.message, sizeof segment.message);
  }
  return ok;
}

// Each turn finishes the oldest segment, and posts a new one in its place.
static bool receive(const struct collective *job, struct step step, size_t limit, bool reduces,
                    struct error *error) {
  struct cursor cursor = cursor_at(job, step.received);
  struct segment segments[SEGMENTS_IN_FLIGHT] = {0};
  for (size_t turn = 0, empty_turns = 0; empty_turns < SEGMENTS_IN_FLIGHT; turn++) {
    size_t place = turn % SEGMENTS_IN_FLIGHT;
    struct segment *segment = &segments[place];
    char *scratch = reduces ? job->scratch + place * POINT_TO_POINT_SEGMENT_BYTES : NULL;
    if (!finish(job->self, &segment->message, error)) {
      return false;
    }
    if (reduces && segment->bytes > 0) {
      const struct operation *reduction = job->reduction;
      job->combine(reduction->dtype, reduction->op, job->output + segment->offset,
                   job->input + segment->offset, scratch,
                   segment->bytes / dtype_size(reduction->dtype));
    }
    *segment = take_segment(job, &cursor, limit);
    char *target = reduces ? scratch : job->output + segment->offset;
    if (!post(job->self, CPU_LIBRARY_RECEIVE, step.from, target, segment->bytes, &segment->message,
              error)) {
      return false;
    }
    empty_turns += segment->bytes == 0;
  }
  return true;
}

// Sends from `source`. If the step `reduces`, it combines what it receives with the input. All
// sends are posted first, so that the library can start each one as soon as its receiver is ready.
static bool run_step(const struct collective *job, struct step step, const char *source,
                     bool reduces, struct error *error) {
  size_t limit = reduces ? POINT_TO_POINT_SEGMENT_BYTES : CPU_LIBRARY_CALL_BYTES;
  struct buffer sends = {0};
  bool ok = post_sends(job, step, source, limit, &sends, error) &&
            receive(job, step, limit, reduces, error);
  for (size_t at = 0; ok && at < sends.length; at += sizeof(void *)) {
    ok = finish(job->self, (void **)(sends.data + at), error);
  }
  buffer_free(&sends);
  return ok;
}

static bool reduce_scatter(struct collective *job, struct error *error) {
  const struct point_to_point *self = job->self;
  // On a ring, a member receives each block only once, and so can always combine it with the input.
  if (!self->uses_ring && job->input != job->output) {
    job->input = memcpy(job->output, job->input, job->offsets[self->size]);
  }
  struct allocation scratch;
  if (!device_cpu.allocate(&scratch, SEGMENTS_IN_FLIGHT * POINT_TO_POINT_SEGMENT_BYTES, error)) {
    return false;
  }
  job->scratch = scratch.data;
  bool ok = true;
  for (int index = 0, count = count_steps(self); ok && index < count; index++) {
    const char *source = index == 0 ? job->input : job->output;
    ok = run_step(job, reduce_scatter_step(self, index), source, true, error);
  }
  device_cpu.release(&scratch);
  return ok;
}

// If `root` is not -1, only that member needs the whole output.
static bool all_gather(const struct collective *job, int root, struct error *error) {
  const struct point_to_point *self = job->self;
  bool ok = true;
  for (int index = 0, count = count_steps(self); ok && index < count; index++) {
    struct step step = all_gather_step(self, index);
    if (root >= 0 && index == count - 1) { // nobody passes on what the last step brings
      step.sent.count = step.to == root ? step.sent.count : 0;
      step.received.count = self->member == root ? step.received.count : 0;
    }
    ok = run_step(job, step, job->output, false, error);
  }
  return ok;
}

static bool broadcast(const struct point_to_point *self, char *data, size_t bytes, int root,
                      struct error *error) {
  struct tree tree = make_tree(self, root);
  size_t limit = self->size == 2 ? CPU_LIBRARY_CALL_BYTES : POINT_TO_POINT_SEGMENT_BYTES;
  size_t count = (bytes + limit - 1) / limit;
  void *receives[SEGMENTS_IN_FLIGHT] = {0};
  void *sends[SEGMENTS_IN_FLIGHT][CHILD_LIMIT] = {0};
  bool ok = true;
  // A segment's receive is posted in one turn. SEGMENTS_IN_FLIGHT turns later it is finished, and
  // the sends are posted. Those are finished as many turns after that.
  for (size_t turn = 0; ok && turn < count + 2 * (size_t)SEGMENTS_IN_FLIGHT; turn++) {
    size_t place = turn % SEGMENTS_IN_FLIGHT;
    ok = finish(self, &receives[place], error);
    if (ok && turn < count && tree.parent >= 0) {
      ok = post(self, CPU_LIBRARY_RECEIVE, tree.parent, data + turn * limit,
                size_min(limit, bytes - turn * limit), &receives[place], error);
    }
    for (int i = 0; ok && i < tree.child_count; i++) {
      ok = finish(self, &sends[place][i], error);
      if (ok && turn >= SEGMENTS_IN_FLIGHT && turn - SEGMENTS_IN_FLIGHT < count) {
        size_t offset = (turn - SEGMENTS_IN_FLIGHT) * limit;
        ok = post(self, CPU_LIBRARY_SEND, tree.children[i], data + offset,
                  size_min(limit, bytes - offset), &sends[place][i], error);
      }
    }
  }
  return ok;
}

// Two members send each other all their data. That moves no more bytes than the two halves of an
// all_reduce would, and takes one step. Both reduce in the same order, and so get the same bits.
static bool swap_and_reduce(const struct point_to_point *self, const struct operation *operation,
                            cpu_library_combine *combine, struct error *error) {
  size_t bytes = operation->count * dtype_size(operation->dtype);
  struct allocation scratch = {0};
  bool is_in_place = operation->input == operation->output;
  if (is_in_place && !device_cpu.allocate(&scratch, bytes, error)) {
    return false;
  }
  char *received = is_in_place ? scratch.data : operation->output;
  struct piece pieces[2] = {0};
  pieces[!self->member] = (struct piece){.send_bytes = bytes, .receive_bytes = bytes};
  bool ok = point_to_point_exchange(self, operation->input, received, pieces, error);
  if (ok) {
    const void *inputs[] = {operation->input, received};
    combine(operation->dtype, operation->op, operation->output, inputs[self->member],
            inputs[!self->member], operation->count);
  }
  if (is_in_place) {
    device_cpu.release(&scratch);
  }
  return ok;
}

bool point_to_point_run(const struct point_to_point *self, const struct operation *operation,
                        cpu_library_combine *combine, struct error *error) {
  if (operation->pattern == PATTERN_BROADCAST) {
    return broadcast(self, operation->output, operation->count, operation->root, error);
  }
  size_t size = (size_t)self->size;
  if (size == 2 && operation->pattern == PATTERN_ALL_REDUCE &&
      operation->count * dtype_size(operation->dtype) <= POINT_TO_POINT_SWAP_BYTES) {
    return swap_and_reduce(self, operation, combine, error);
  }
  struct collective job = {self,
                           memory_zeroed(size + 1, sizeof(size_t)),
                           operation->output,
                           operation,
                           combine,
                           operation->input};
  bool gathers = operation->pattern == PATTERN_ALL_GATHER;
  size_t count = gathers ? operation->count * size : operation->count;
  for (size_t i = 0; i <= size; i++) {
    job.offsets[i] = count * i / size * dtype_size(operation->dtype);
  }
  if (gathers) {
    memmove(job.output + job.offsets[self->member], job.input, operation->count);
  }
  bool ok = (gathers || reduce_scatter(&job, error)) &&
            all_gather(&job, operation->pattern == PATTERN_REDUCE ? operation->root : -1, error);
  free(job.offsets);
  return ok;
}

bool point_to_point_all_gather(const struct point_to_point *self, char *output,
                               const struct piece *pieces, struct error *error) {
  struct collective job = {self, memory_zeroed((size_t)self->size + 1, sizeof(size_t)), output};
  for (int i = 0; i < self->size; i++) {
    job.offsets[i + 1] = job.offsets[i] + pieces[i].receive_bytes;
  }
  bool ok = all_gather(&job, -1, error);
  free(job.offsets);
  return ok;
}

bool point_to_point_exchange(const struct point_to_point *self, const char *input, char *output,
                             const struct piece *pieces, struct error *error) {
  size_t size = (size_t)self->size;
  void **messages = memory_zeroed(2 * size, sizeof *messages);
  bool ok = true;
  // Each member starts with a different peer, so that they do not all send to the same one first.
  for (int distance = 1; ok && distance < self->size; distance++) {
    int from = member_at(self, -distance);
    int to = member_at(self, distance);
    ok = post(self, CPU_LIBRARY_RECEIVE, from, output + pieces[from].receive_offset,
              pieces[from].receive_bytes, &messages[from], error) &&
         post(self, CPU_LIBRARY_SEND, to, input + pieces[to].send_offset, pieces[to].send_bytes,
              &messages[size + (size_t)to], error);
  }
  for (size_t i = 0; ok && i < 2 * size; i++) {
    ok = finish(self, &messages[i], error);
  }
  free(messages);
  return ok;
}
