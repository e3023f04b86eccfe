// Writes what the Python module must know of our headers as Python, so that the two cannot differ.
#include <signal.h>
#include <stddef.h>
#include <stdio.h>

#include "base/message.h"
#include "control/call_log.h"

int main(int count, char **arguments) {
  if (count != 2 || !freopen(arguments[1], "w", stdout)) {
    return 1;
  }
  printf("FRAME_VERSION = %d\nSTACK_SIGNAL = %d\n", FRAME_VERSION, STACK_SNAPSHOT_SIGNAL);
  printf("MESSAGES = {\n");
#define F(TYPE, name) "'" #name "', "
#define M(CONSTANT, name, fields)                                                                  \
  printf("  '" #name "': (%d, (" fields ")),\n", MESSAGE_##CONSTANT);
  PYTHON_MESSAGES(M, F)
  EXCEPTION_MESSAGE(M, F)
  printf("}\nRECORD_FORMAT = '%s'\n", CALL_RECORD_FORMAT);
  printf("RECORD_COUNT = %d\nANY_SENDER = %u\n", CALL_LOG_RECORDS, CALL_ANY_SENDER);
  printf("RECORDS_OFFSET = %zu\n", offsetof(struct call_log, records));
  printf("LOG_BYTES = %zu\n", sizeof(struct call_log));
#define X(name)                                                                                    \
  printf("WORD_OF_" #name " = %zu\n", offsetof(struct call_log, name) / sizeof(uint64_t));
  CALL_LOG_WORDS(X)
#undef X
#define X(NAME, ...) printf(#NAME " = %d\n", LOG_##NAME);
  CALL_LOG_EVENTS(X)
  CALL_LOG_FLAGS(X)
#undef X
#define X(NAME, value) printf(#NAME " = %d\n", STREAM_##NAME);
  STREAM_FLAGS(X)
#undef X
#define X(NAME, name) printf(#NAME " = %d\n", CALL_##NAME);
  CALL_NAMES(X)
#undef X
#define X(NAME) #NAME " "
  printf("DTYPES = '%s'.lower().split()\n", DTYPES(X) MORE_DTYPES(X));
  printf("OPS = '%s'.lower().split()\n", OPS(X) MORE_OPS(X));
#undef X
  return fclose(stdout) == 0 ? 0 : 1;
}
