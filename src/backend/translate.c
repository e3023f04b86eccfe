// Translates a transfer into the calls that collective libraries have.
#include "backend/translate.h"

static void lay_out_exchange(const struct transfer *transfer, int size, int member,
                             struct piece *pieces) {
  size_t part = transfer->part;
  bool cuts_input = transfer->pattern == PATTERN_SCATTER || transfer->pattern == PATTERN_ALL_TO_ALL;
  for (int peer = 0; peer < size; peer++) {
    size_t offset = (size_t)peer * part;
    struct piece *piece = &pieces[peer];
    *piece = transfer->pieces ? transfer->pieces[peer]
                              : (struct piece){cuts_input ? offset : 0, part, offset, part, 0};
    if (transfer->pattern == PATTERN_GATHER) {
      piece->send_bytes = peer == transfer->root ? piece->send_bytes : 0;
      piece->receive_bytes = member == transfer->root ? piece->receive_bytes : 0;
    } else if (transfer->pattern == PATTERN_SCATTER) {
      piece->send_bytes = member == transfer->root ? piece->send_bytes : 0;
      piece->receive_bytes = peer == transfer->root ? piece->receive_bytes : 0;
      piece->receive_offset = 0;
    }
  }
  // In place, our own part is already where it belongs.
  struct piece *own = &pieces[member];
  if (own->send_bytes > 0 &&
      transfer->input.data + own->send_offset == transfer->output.data + own->receive_offset) {
    own->send_bytes = own->receive_bytes = 0;
  }
}

bool translate_transfer(const struct transfer *transfer, int size, int member,
                        struct operation *operation, struct piece *pieces) {
  enum pattern pattern = transfer->pattern;
  bool reduces = pattern == PATTERN_ALL_REDUCE || pattern == PATTERN_REDUCE ||
                 pattern == PATTERN_REDUCE_SCATTER;
  *operation = (struct operation){.pattern = pattern,
                                  .input = transfer->input.data,
                                  .output = transfer->output.data,
                                  .count = transfer->part,
                                  .dtype = reduces ? transfer->dtype : DTYPE_U8,
                                  // NCCL before 2.29.7 drops the tail of a one-rank average.
                                  .op = size == 1 ? OP_SUM : transfer->op,
                                  .root = transfer->root};
  if (pattern == PATTERN_BROADCAST) { // in place, on every member
    struct span both = member == transfer->root ? transfer->input : transfer->output;
    operation->input = operation->output = both.data;
    operation->count = both.bytes;
  }
  operation->count /= dtype_size(operation->dtype);
  bool exchanges = transfer->pieces || pattern == PATTERN_GATHER || pattern == PATTERN_SCATTER ||
                   pattern == PATTERN_ALL_TO_ALL;
  if (exchanges) {
    lay_out_exchange(transfer, size, member, pieces);
  }
  return exchanges;
}
