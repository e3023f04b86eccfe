// Encodes and decodes the lines that travel between nodes.
#include "control/gate_lines.h"

static size_t carried_bytes(uint32_t flags) { return flags >> GATE_CARRIED_SHIFT; }

static char *carried_data(const struct gate *gate, int member, size_t bytes) {
  return (char *)(bytes > GATE_LINE_PAYLOAD ? gate_buffer(gate, member)
                                            : gate_line(gate, member)->payload);
}

void gate_lines_append(const struct gate *gate, int member, struct buffer *lines,
                       size_t *run_offset) {
  const struct gate_line *line = gate_line(gate, member);
  struct gate_lines_run run = {0};
  if (*run_offset != SIZE_MAX) {
    memcpy(&run, lines->data + *run_offset, sizeof run);
  }
  if (run.count == 0 || run.flags != line->flags || !call_equals(&run.call, &line->call)) {
    run = (struct gate_lines_run){0, line->flags, line->call};
    *run_offset = lines->length;
    buffer_append(lines, &run, sizeof run);
  }
  run.count++;
  memcpy(lines->data + *run_offset, &run.count, sizeof run.count);
  size_t bytes = carried_bytes(line->flags);
  buffer_append(lines, carried_data(gate, member, bytes), bytes);
}

static bool take(struct gate_lines_reader *reader, void *target, size_t bytes) {
  if (bytes > (size_t)(reader->end - reader->next)) {
    return false;
  }
  memcpy(target, reader->next, bytes);
  reader->next += bytes;
  return true;
}

bool gate_lines_read(const struct gate *gate, int member, struct gate_lines_reader *reader) {
  struct gate_lines_run *run = &reader->run;
  if (run->count == 0 && (!take(reader, run, sizeof *run) || run->count == 0)) {
    return false;
  }
  size_t bytes = carried_bytes(run->flags);
  if (bytes > gate->buffer_bytes || !take(reader, carried_data(gate, member, bytes), bytes)) {
    return false;
  }
  struct gate_line *line = &gate->line_pairs[member].lines[gate->sync_seq & 1];
  line->flags = run->flags;
  line->call = run->call;
  atomic_store_explicit(&line->sync_seq, gate->sync_seq, memory_order_release);
  run->count--;
  return true;
}
