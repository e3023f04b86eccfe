// The form in which members' lines travel between nodes: runs of members whose lines have the same
// flags and call, each followed by the bytes that those members carry. So a barrier's message has
// one size, however many members it speaks for.
#pragma once

#include "control/gate.h"

// Appends the line that `member` has published at the gate's latest synchronisation. `run_offset`
// says where the last run starts. It must be SIZE_MAX for the first line of a message.
void gate_lines_append(const struct gate *gate, int member, struct buffer *lines,
                       size_t *run_offset);

struct gate_lines_reader {
  const char *next, *end;
  struct gate_lines_run {
    uint32_t count, flags;
    struct call call;
  } run;
};

// Writes the next line of a message into the gate, as that of `member`. Returns false if the
// message has ended or is malformed.
bool gate_lines_read(const struct gate *gate, int member, struct gate_lines_reader *reader);
