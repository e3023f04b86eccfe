// Turns a call's record into text for messages.
#include "control/call.h"

#include <inttypes.h>

const char *const call_names[CALL_NAME_COUNT + 1] = {
#define X(NAME, name) #name,
    CALL_NAMES(X)
#undef X
};

#define X(name) #name,

const char *call_dtype_name(unsigned dtype) {
  static const char *const more[] = {MORE_DTYPES(X)};
  if (dtype < DTYPE_COUNT) {
    return dtype_names[dtype];
  }
  return dtype - DTYPE_COUNT < LENGTH(more) ? more[dtype - DTYPE_COUNT] : NULL;
}

const char *call_op_name(unsigned op) {
  static const char *const more[] = {MORE_OPS(X)};
  if (op < OP_COUNT) {
    return op_names[op];
  }
  return op - OP_COUNT < LENGTH(more) ? more[op - OP_COUNT] : NULL;
}

#undef X

enum { HAS_DATA = 1, HAS_OP = 2, HAS_ROOT = 4 };

static const int arguments[CALL_NAME_COUNT] = {
    [CALL_ALL_REDUCE] = HAS_DATA | HAS_OP,
    [CALL_REDUCE] = HAS_DATA | HAS_OP | HAS_ROOT,
    [CALL_BROADCAST] = HAS_DATA | HAS_ROOT,
    [CALL_ALL_GATHER] = HAS_DATA,
    [CALL_GATHER] = HAS_DATA | HAS_ROOT,
    [CALL_SCATTER] = HAS_ROOT,
    [CALL_REDUCE_SCATTER] = HAS_DATA | HAS_OP,
    [CALL_ALL_TO_ALL] = HAS_DATA,
    [CALL_SCAN] = HAS_DATA | HAS_OP,
    [CALL_EXSCAN] = HAS_DATA | HAS_OP,
    [CALL_SEND] = HAS_DATA,
    [CALL_BROADCAST_OBJECT] = HAS_ROOT,
    [CALL_GATHER_OBJECT] = HAS_ROOT,
    [CALL_SCATTER_OBJECT] = HAS_ROOT,
    [CALL_GUARD] = HAS_ROOT,
};

struct call_text call_describe(const struct call *call, bool receiving) {
  struct call_text description = {"an unknown call"};
  // The record may come from memory that a crashing rank has written over.
  if (call->name >= CALL_NAME_COUNT || !call_dtype_name(call->dtype) || !call_op_name(call->op)) {
    return description;
  }
  const char *name = call_names[call->name];
  if (receiving) {
    name = call->name == CALL_SEND ? "recv" : "recv_object";
  }
  // Each item starts with ", ". The result skips the first two bytes, so it has no leading comma.
  char list[96] = "  ";
  size_t at = 0;
#define ADD(...) (at += text_format(list + at, sizeof list - at, ", " __VA_ARGS__))
  if (arguments[call->name] & HAS_DATA && call->uneven && call->count == 0) {
    ADD("uneven parts of %s", call_dtype_name(call->dtype));
  } else if (arguments[call->name] & HAS_DATA || call->count > 0) {
    ADD("%s%" PRIu64 " x %s", call->uneven ? "rows of " : "", call->count,
        call_dtype_name(call->dtype));
  }
  if (call->on_accelerator) {
    at += text_format(list + at, sizeof list - at, " on the device");
  }
  if (call->uneven && call->counts_digest) {
    ADD("counts #%06" PRIx64, call->counts_digest & 0xffffff);
  }
  if (arguments[call->name] & HAS_OP) {
    ADD("%s", call_op_name(call->op));
  }
  if (arguments[call->name] & HAS_ROOT) {
    ADD("root %d", call->root);
  }
  if (call_is_send(call) && receiving && call->sender == CALL_ANY_SENDER) {
    ADD("from any rank");
  } else if (call_is_send(call)) {
    ADD("%s %d", receiving ? "from" : "to", receiving ? (int)call->sender : call->root);
  }
  if (call_is_send(call) && call->tag) {
    ADD("tag %" PRIu32, call->tag);
  }
#undef ADD
  text_format(description.text, sizeof description.text, "%s(%s)", name, list + 2);
  return description;
}
