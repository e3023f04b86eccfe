// What a node remembers of its ranks' calls, stream by stream, until the checker has compared them.
#pragma once

#include "supervisor/log_reader.h"

// One rank's part in one stream.
struct history;

struct history *history_new(int rank, const struct message_log_stream *definition);
int64_t history_key(const struct history *history);
const char *history_group(const struct history *history);
// `location` must stay valid.
void history_add_call(struct history *history, const struct call_record *record,
                      const char *location);
void history_add_refusal(struct history *history);
// Takes the END record of a Lua rank.
void history_add_end(struct history *history, const struct call_record *record);

// Sends the checker the streams that are new, and the progress of those that have changed.
void history_report_changes(void);
void history_answer_digest(const struct message_query_digest *query);
void history_answer_calls(const struct message_query_calls *query);
