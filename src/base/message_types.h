// The one definition of every message between distrun's processes, for both C and Lua.
// base/message.h explains the types of the fields, and how to send and read a message.
//
// M(CONSTANT, name, fields) defines a message, and F(TYPE, name) one of its fields. No field may be
// called `type` or `kind`, which hold the message's own name in C and in Lua.
#pragma once

// clang-format off

// Setting up a link between two hosts. Processes of different versions must understand these well
// enough to refuse each other, so their order and their fields never change.
#define HANDSHAKE_MESSAGES(M, F)                                                                   \
  M(KEY, key, F(STRING, public_key))                                                               \
  /* Shows that the sender has the job's secret. A listener refuses a wrong proof with none. */    \
  M(PROOF, proof, F(OPTIONAL_STRING, proof))                                                       \
  /* The first encrypted message. One of the join messages follows it. */                          \
  M(HELLO, hello, F(STRING, version) F(STRING, host) F(OPTIONAL_STRING, address))                  \
  /* The owner's last message on a link: the job has ended, or the caller is refused. */           \
  M(JOB_RESULT, job_result,                                                                        \
    F(INTEGER, status)                                                                             \
    F(OPTIONAL_STRING, text)                                                                       \
    F(BOOLEAN, is_timeout)                                                                         \
    F(BOOLEAN, is_unreported) /* the owner has not printed the text, so the receiver should */)

// Between the owner of a job and the agents on its other nodes.
#define AGENT_MESSAGES(M, F)                                                                       \
  /* On the standard input of an agent that ssh or srun has started. */                            \
  M(AGENT_SETUP, agent_setup,                                                                      \
    F(STRING, mode)                                                                                \
    F(VALUE, endpoint)                                                                             \
    F(OPTIONAL_STRING, name) /* absent under srun, whose variables name the node */                \
    F(OPTIONAL_STRING, iface)                                                                      \
    F(OPTIONAL_STRING, folder)                                                                     \
    F(VALUE, variables))                                                                           \
  M(JOIN_NODE, join_node, F(OPTIONAL_STRING, name) F(OPTIONAL_INTEGER, node_count))                \
  /* The answer to join_node, with the owner's options that hold for all nodes. */                 \
  M(NODE_ADMITTED, node_admitted,                                                                  \
    F(VALUE, options) F(BOOLEAN, is_spare)) /* which waits for a restart, without a limit */       \
  M(QUERY_INVENTORY, query_inventory, F(VALUE, options) F(VALUE, roles) F(STRING, run_time))       \
  M(INVENTORY, inventory, F(VALUE, inventory))                                                     \
  M(FIND_PORT, find_port, F(OPTIONAL_INTEGER, port))                                               \
  M(PORT, port, F(INTEGER, port))                                                                  \
  /* Takes the place of the answer to any request. */                                              \
  M(REQUEST_FAILED, request_failed, F(STRING, reason))                                             \
  /* The agent starts its part of a world, and answers by calling again with join_supervisor. */   \
  M(START_NODE, start_node,                                                                        \
    F(STRING, token)                                                                               \
    F(INTEGER, node)                                                                               \
    F(STRING, address) /* at which the other nodes reach this one */                               \
    F(VALUE, options)                                                                              \
    F(INTEGER, hub_node)                                                                           \
    F(STRING, key)                                                                                 \
    F(VALUE, layout)                                                                               \
    F(OPTIONAL_VALUE, program)                                                                     \
    F(OPTIONAL_VALUE, request)                                                                     \
    F(OPTIONAL_VALUE, search_paths) /* where the ranks' `require` looks */                         \
    F(BOOLEAN, has_terminal)                                                                       \
    F(OPTIONAL_VALUE, terminal_size)                                                               \
    F(NUMBER, clock_base_us))                                                                      \
  M(JOIN_SUPERVISOR, join_supervisor, F(STRING, token))

// For ranks that another launcher has started.
#define EXTERNAL_RANK_MESSAGES(M, F)                                                               \
  /* On the standard input of a node daemon. Rank 0's daemon gets a listener, and every other */   \
  /* daemon gets its node and the job's id. */                                                     \
  M(DAEMON_SETUP, daemon_setup,                                                                    \
    F(STRING, mode)                                                                                \
    F(STRING, launcher)                                                                            \
    F(INTEGER, world_size)                                                                         \
    F(VALUE, options)                                                                              \
    F(VALUE, workload)                                                                             \
    F(VALUE, endpoint)                                                                             \
    F(OPTIONAL_INTEGER, listener)                                                                  \
    F(OPTIONAL_INTEGER, node)                                                                      \
    F(OPTIONAL_STRING, job_id))                                                                    \
  /* From each rank to the owner, which answers once all have joined. */                           \
  M(JOIN_RANK, join_rank,                                                                          \
    F(INTEGER, rank) F(INTEGER, world_size) F(INTEGER, pid) F(STRING, node_identity))              \
  M(NODE_ASSIGNMENT, node_assignment, F(STRING, job_id) F(INTEGER, node) F(BOOLEAN, starts_daemon))\
  /* Between a rank and the supervisor of its node. */                                             \
  M(ATTACH, attach, F(INTEGER, rank))                                                              \
  M(ATTACHED, attached, F(INTEGER, supervisor_pid) F(INTEGER, control_descriptor) F(INTEGER, slot) \
    F(STRING, descriptor_socket))                                                                  \
  M(LEAVE, leave, F(INTEGER, status))

// From the owner or an agent to the supervisor that it has just started, in this order.
#define SETUP_MESSAGES(M, F)                                                                       \
  /* Only in a job of several nodes. The last three lists have an entry for each peer. */          \
  M(NODES, nodes,                                                                                  \
    F(INTEGER, own_node)                                                                           \
    F(INTEGER, hub_node)                                                                           \
    F(STRING, key) /* for the links between ranks */                                               \
    F(BOOLEAN, is_hub)                                                                             \
    F(BOOLEAN, started_by_owner)                                                                   \
    F(BOOLEAN, is_unauthenticated)                                                                 \
    F(BOOLEAN, hub_has_terminal)                                                                   \
    F(INTEGER, heartbeat_ms)                                                                       \
    F(INTEGER, clock_offset_us) /* the hub's monotonic clock less this node's */                   \
    F(OPTIONAL_STRING, address)                                                                    \
    F(INTEGERS, node_of_rank)                                                                      \
    F(INTEGERS, peer_nodes)                                                                        \
    F(INTEGERS, peer_descriptors)                                                                  \
    F(STRINGS, peer_ciphers))                                                                      \
  M(JOB, job,                                                                                      \
    F(INTEGER, rank_count) /* on this node */                                                      \
    F(INTEGER, usable_cores)                                                                       \
    F(INTEGER, grace_ms)                                                                           \
    F(INTEGER, notice_ms)                                                                          \
    F(INTEGER, timeout_ms) /* for programs; 0 for none */                                          \
    F(INTEGER, stall_timeout_ms)                                                                   \
    F(BOOLEAN, observes_stacks)                                                                    \
    F(BOOLEAN, observes_calls)                                                                     \
    F(BOOLEAN, has_checks_behind)                                                                  \
    F(BOOLEAN, keep_going)                                                                         \
    F(BOOLEAN, is_singleton)                                                                       \
    F(BOOLEAN, has_external_ranks)                                                                 \
    F(BOOLEAN, pipes_output) /* even that of a single rank */                                      \
    F(BOOLEAN, holds_lines) /* output passes in whole lines */                                     \
    F(BOOLEAN, reports_output) /* the owner also gets it as rank_output */                         \
    F(BOOLEAN, has_timestamps)                                                                     \
    F(OPTIONAL_STRING, trace_path))                                                                \
  /* The supervisor listens on the socket, and sends this message on to each client. */            \
  M(JOB_INFO, job_info,                                                                            \
    F(STRING, socket_name)                                                                         \
    F(STRING, id)                                                                                  \
    F(INTEGER, owner_pid)                                                                          \
    F(INTEGER, world_size)                                                                         \
    F(INTEGER, attempt)                                                                            \
    F(NUMBER, started)                                                                             \
    F(STRING, title)                                                                               \
    F(BOOLEAN, is_singleton))                                                                      \
  /* The ranks are offered PMI-1 and PMIx. Each app is a run of ranks with one program. */         \
  M(MPI, mpi,                                                                                      \
    F(STRING, name)                                                                                \
    F(OPTIONAL_STRING, process_mapping)                                                            \
    F(INTEGERS, app_sizes)                                                                         \
    F(INTEGERS, reserved_ports)) /* These are free now, but ranks will listen on them. */                     \
  /* In a list of variables, "NAME=value" sets one and "NAME" removes it. */                       \
  M(PROGRAM, program, F(BOOLEAN, is_lua) F(STRINGS, arguments) F(STRINGS, variables))              \
  /* Lines that are shown and logged, and that have one of the texts, also go to this file. */     \
  M(OUTPUT_FILTER, output_filter, F(BOOLEAN, is_stderr) F(STRING, path) F(STRINGS, texts))         \
  /* One of these two follows for each rank of the node. */                                        \
  M(START_RANK, start_rank,                                                                        \
    F(STRINGS, arguments) /* in place of the program's, unless there are none */                   \
    F(STRINGS, variables)                                                                          \
    F(OPTIONAL_STRING, starter) /* the socket of the process that is to be its parent */           \
    F(INTEGERS, cpus)                                                                              \
    F(BOOLEAN, inherits_input)                                                                     \
    F(BOOLEAN, gets_relayed_input)                                                                 \
    F(BOOLEAN, may_use_terminal) /* a stream that is shown on a terminal is a pseudo-terminal */   \
    F(BOOLEAN, needs_terminal) /* so is standard output in any case, which C then flushes by line */\
    F(BOOLEAN, shows_stdout)                                                                       \
    F(BOOLEAN, shows_stderr)                                                                       \
    F(OPTIONAL_STRING, stdout_tag)                                                                 \
    F(OPTIONAL_STRING, stderr_tag)                                                                 \
    F(OPTIONAL_STRING, stdout_log)                                                                 \
    F(OPTIONAL_STRING, stderr_log)                                                                 \
    F(OPTIONAL_STRING, error_file)) /* by default it is a file in memory */                        \
  M(WATCH_RANK, watch_rank, F(INTEGER, pid))

// From the owner to a running job. The hub passes each on to the nodes that it concerns.
#define COMMAND_MESSAGES(M, F)                                                                     \
  /* These two carry code. Without a rank, `run` is for every rank of the supervisor's node. */    \
  M(RUN, run, F(OPTIONAL_INTEGER, rank) F(VALUE, request) F(VALUE, context))                       \
  M(CONSOLE_REQUEST, console_request, F(INTEGER, rank) F(VALUE, request))                          \
  /* The answer to a rank_event. It is never code. */                                              \
  M(REPLY, reply, F(INTEGER, rank) F(STRING, text))                                                \
  /* Passes a signal to one rank or to all, and lets the job go on. */                             \
  M(SIGNAL, signal, F(INTEGER, number) F(OPTIONAL_INTEGER, rank))                                  \
  /* Ends the job with a signal, and after the grace period with SIGKILL. */                       \
  M(STOP, stop, F(INTEGER, signal) F(OPTIONAL_STRING, reason))                                     \
  M(KILL, kill, F(BOOLEAN, is_grace_over))                                                         \
  M(SET_GRACE, set_grace, F(INTEGER, grace_ms))                                                    \
  M(TERMINAL_SIZE, terminal_size, F(INTEGER, rows) F(INTEGER, columns))                            \
  /* The supervisor reads its standard input, and passes it on to the ranks that are to get it. */ \
  M(RELAY_INPUT, relay_input, F(OPTIONAL_INTEGER, rank))                                           \
  M(SUSPEND, suspend, F(BOOLEAN, is_suspended))                                                    \
  M(CONSOLE, console, F(BOOLEAN, takes_output) F(BOOLEAN, pauses_clocks))                          \
  /* Also from `distrun status`, and between supervisors. A final query ends the job, and */       \
  /* a brief one asks no rank for its stack. */                                                    \
  M(QUERY_STATUS, query_status, F(BOOLEAN, is_final) F(BOOLEAN, is_brief))

// Where a rank is: its last collective call, and the innermost frame of its script.
#define RANK_LOCATION_FIELDS(F)                                                                    \
    F(BOOLEAN, is_in_call)                                                                         \
    F(OPTIONAL_STRING, call)                                                                       \
    F(OPTIONAL_STRING, call_location)                                                              \
    F(OPTIONAL_STRING, blocked_in) /* a function of distrun or of C that the script has called */  \
    F(OPTIONAL_STRING, script_location)                                                            \
    F(OPTIONAL_STRING, traceback)                                                                  \
    F(BOOLEAN, has_python) /* a Python process of the rank has loaded our module */                \
    F(OPTIONAL_STRING, python_stack) /* report/python_stack.lua describes the format */            \
    F(OPTIONAL_STRING, limitation) /* why the rank's calls are not logged */

#define DIAGNOSIS_FIELDS(F)                                                                        \
    F(STRING, failure_kind)                                                                        \
    F(INTEGERS, ranks)                                                                             \
    F(INTEGERS, origins) /* of a timeout: the ranks at the end of the chain of waits */            \
    F(STRING, group)                                                                               \
    F(OPTIONAL_INTEGER, call_number) /* absent for a send */                                       \
    F(STRING, call)                                                                                \
    F(OPTIONAL_STRING, location)

// An exception is ending a Python rank. One without a type withdraws the one before it.
#define EXCEPTION_MESSAGE(M, F)                                                                    \
  M(EXCEPTION, exception,                                                                          \
    F(INTEGER, rank)                                                                               \
    F(OPTIONAL_STRING, exception_type)                                                             \
    F(STRING, text)                                                                                \
    F(OPTIONAL_STRING, python_stack)                                                               \
    F(BOOLEAN, has_lost_peer) /* it says only that another rank has gone */                        \
    F(BOOLEAN, is_timeout)) /* or only that a collective has timed out */

// What the owner hears of a running job.
#define EVENT_MESSAGES(M, F)                                                                       \
  /* These three come from a rank. */                                                              \
  M(RESULT, result, F(INTEGER, rank) F(STRING, packed_value))                                      \
  M(ERROR, error, F(INTEGER, rank) F(VALUE, failure))                                              \
  M(RANK_EVENT, rank_event, F(INTEGER, rank) F(STRING, topic) F(OPTIONAL_VALUE, value))            \
  /* A status query is answered by a rank_status for each rank, and then a status_done. */         \
  M(RANK_STATUS, rank_status,                                                                      \
    F(INTEGER, rank)                                                                               \
    F(OPTIONAL_INTEGER, pid) /* absent once the rank has ended */                                  \
    F(STRING, host)                                                                                \
    F(STRING, state)                                                                               \
    F(INTEGER, waited_ms)                                                                          \
    F(INTEGERS, awaited)                                                                           \
    F(OPTIONAL_STRING, group) /* these two name a logged call that awaits ranks */                 \
    F(OPTIONAL_INTEGER, call_number)                                                               \
    F(OPTIONAL_INTEGER, straggler_percent)                                                         \
    F(INTEGER, calls)                                                                              \
    F(OPTIONAL_INTEGER, cpu_percent)                                                               \
    F(OPTIONAL_INTEGER, rss)                                                                       \
    F(OPTIONAL_STRING, last_output)                                                                \
    F(OPTIONAL_STRING, native_stack) /* see supervisor/native_stack.h */                           \
    F(OPTIONAL_INTEGER, silent_ms)                                                                 \
    RANK_LOCATION_FIELDS(F))                                                                       \
  /* A query that is not for a notice is the final one, or was asked for. */                       \
  M(STATUS_DONE, status_done, F(BOOLEAN, is_for_notice))                                           \
  M(EXITED, exited,                                                                                \
    F(INTEGER, rank)                                                                               \
    F(INTEGER, pid)                                                                                \
    F(INTEGER, exit_code)                                                                          \
    F(OPTIONAL_INTEGER, signal)                                                                    \
    F(BOOLEAN, was_stopped) /* by the supervisor */                                                \
    F(BOOLEAN, was_out_of_memory) /* its control group has counted such a kill */                  \
    F(BOOLEAN, outlasted_grace)                                                                    \
    F(OPTIONAL_STRING, stderr_tail)                                                                \
    F(OPTIONAL_STRING, error_file) /* what the rank has written to TORCHELASTIC_ERROR_FILE */      \
    RANK_LOCATION_FIELDS(F))                                                                       \
  EXCEPTION_MESSAGE(M, F)                                                                          \
  /* The checker ends the job. Before a mismatch it sends the call of each member. */              \
  M(DIAGNOSED_CALL, diagnosed_call, F(INTEGER, rank) F(STRING, call) F(OPTIONAL_STRING, location)) \
  M(DIAGNOSIS, diagnosis,                                                                          \
    DIAGNOSIS_FIELDS(F)                                                                            \
    F(BOOLEAN, follows_exception)) /* a rank made the call while it was already ending */          \
  /* A Lua rank cannot abort a call that has failed so, and ends without raising that. */          \
  M(UNRAISED_FAILURE, unraised_failure,                                                            \
    F(INTEGER, rank)                                                                               \
    DIAGNOSIS_FIELDS(F)                                                                            \
    F(STRING, detail)                                                                              \
    F(NUMBER, seconds))                                                                            \
  /* What a rank has asked of its launcher: "init", "finalize", "abort" or "spawn". */             \
  M(MPI_REQUEST, mpi_request,                                                                      \
    F(INTEGER, rank) F(STRING, request) F(INTEGER, status) F(OPTIONAL_STRING, text))               \
  M(RANK_OUTPUT, rank_output, F(INTEGER, rank) F(BOOLEAN, is_stderr) F(STRING, bytes))             \
  M(STRAGGLER, straggler, F(INTEGER, rank) F(INTEGER, percent))                                    \
  /* The job is ending: for the reason of a `stop`, or because a supervisor got the signal. */     \
  M(STOPPING, stopping, F(INTEGER, signal) F(OPTIONAL_STRING, reason) F(OPTIONAL_INTEGER, node))   \
  /* The job cannot go on, through no fault of a rank. `node` names another node than the hub. */  \
  M(JOB_ERROR, job_error, F(INTEGER, status) F(STRING, text) F(OPTIONAL_INTEGER, node))            \
  /* The link to a node has closed, or has been silent for the heartbeat's time. */                \
  M(NODE_LOST, node_lost,                                                                          \
    F(INTEGER, node)                                                                               \
    F(BOOLEAN, was_silent)                                                                         \
    F(BOOLEAN, we_were_silent)) /* the sender was frozen, so that node has closed the link */      \
  M(OUTPUT, output, F(BOOLEAN, is_stderr) F(STRING, bytes))                                        \
  /* The supervisor's last message. */                                                             \
  M(DONE, done, )

// Between a rank and the job's store, which the hub keeps. These are the operations of a request:
//   set, add   Change the value of a key.
//   has, delete  Answer with a value if the key is set, or was.
//   compare_set  Sets the key, and answers with a value, if it holds `expected`. That may be none.
//   get        Reads a value, as soon as the key is set.
//   wait       The same, but it fails once a rank has ended and all others are in a wait.
//   next       Asks for the next piece of the value that the get or wait with this id is reading.
//   expire     Has that get answered without a value, if its key is still not set.
//   cancel     Ends that get without an answer.
#define STORE_MESSAGES(M, F)                                                                       \
  M(STORE_REQUEST, store_request,                                                                  \
    F(INTEGER, rank)                                                                               \
    F(INTEGER, request_id)                                                                         \
    F(STRING, operation)                                                                           \
    F(STRING, key) \
    F(OPTIONAL_STRING, expected) \
    F(OPTIONAL_STRING, value))                                                                     \
  /* A set gets no value, and neither does an add to something that is not a number. */            \
  M(STORE_REPLY, store_reply,                                                                      \
    F(INTEGER, rank)                                                                               \
    F(INTEGER, request_id)                                                                         \
    F(OPTIONAL_STRING, value)                                                                      \
    F(BOOLEAN, has_more) /* the value is a piece, and not the last one */                          \
    F(OPTIONAL_STRING, failure_kind) /* of a wait that has failed */                               \
    F(INTEGERS, culprits))

// Only between the hub and the other supervisors.
#define PEER_MESSAGES(M, F)                                                                        \
  M(HEARTBEAT, heartbeat, )                                                                        \
  M(TRACE_EVENTS, trace_events, F(STRING, json))                                                   \
  /* The hub has written one `output` or `trace_events`, and has room for another. */              \
  M(OUTPUT_CREDIT, output_credit, )                                                                \
  /* A spoke sends its data once all its ranks are in a fence. The hub answers with that of all. */\
  M(MPI_FENCE, mpi_fence, F(STRING, bytes))                                                        \
  M(NOTICE_DUE, notice_due, )                                                                      \
  /* Relayed standard input; no bytes mean its end. Each spoke answers once it is written. */      \
  M(INPUT, input, F(STRING, bytes))                                                                \
  M(INPUT_CREDIT, input_credit, )                                                                  \
  M(RANK_STATES, rank_states, F(INTEGERS, runs)) /* triples of a first rank, a count and a state */\
  M(RANK_ADDRESS, rank_address,                                                                    \
    F(INTEGER, rank) F(STRING, host) F(STRING, address) F(INTEGER, port))                          \
  M(QUERY_ADDRESS, query_address, F(INTEGER, rank))                                                \
  M(HAS_WAITS, has_waits, )                                                                        \
  /* A spoke answers with a rank_wait for each blocked rank, and then a waits_done. */             \
  M(QUERY_WAITS, query_waits, )                                                                    \
  M(RANK_WAIT, rank_wait,                                                                          \
    F(INTEGER, rank)                                                                               \
    F(INTEGER, version) /* 0 for a rank that has just timed out on the awaited rank */             \
    F(INTEGER, passes)                                                                             \
    F(INTEGERS, awaited) \
    F(BOOLEAN, is_any) \
    F(BOOLEAN, is_multi_node)                                                                      \
    F(INTEGER, key)                                                                                \
    F(OPTIONAL_INTEGER, sync_seq)) /* only for a group's gate on several nodes */                  \
  M(WAITS_DONE, waits_done, F(BOOLEAN, has_waits))                                                 \
  M(RANK_ORIGINS, rank_origins, F(INTEGER, rank) F(INTEGER, version) F(INTEGERS, origins))         \
  M(DEADLOCK, deadlock, F(INTEGERS, ranks))

// Between the judge in the hub and each node. A key names a gate, and control/rank_runs.h
// describes member_runs. Both come first, so that they can be read without knowing the message.
#define JUDGE_MESSAGES(M, F)                                                                       \
  M(GATE_WAITS, gate_waits, F(INTEGER, key) F(INTEGERS, member_runs) F(STRING, wait))              \
  M(GATE_FAILED, gate_failed, F(INTEGER, key) F(INTEGERS, member_runs) F(STRING, failure))         \
  M(GATE_LEFT, gate_left, F(INTEGER, key) F(INTEGERS, member_runs) F(BOOLEAN, has_node_left))      \
  M(QUERY_GATE, query_gate,                                                                        \
    F(INTEGER, key)                                                                                \
    F(INTEGER, query_id)                                                                           \
    F(INTEGERS, members) /* pairs of a member on that node and its world rank */                   \
    F(OPTIONAL_INTEGER, overdue_seq) /* the synchronisation of a wait that has timed out */        \
    F(INTEGER, timeout_ns))                                                                        \
  M(GATE_STATE, gate_state,                                                                        \
    F(INTEGER, key)                                                                                \
    F(INTEGER, query_id)                                                                           \
    F(INTEGER, exchanged_seq)                                                                      \
    F(STRING, members) /* a struct member_state for each */                                        \
    F(INTEGERS, origins) /* of the members that are late for the overdue wait */                   \
    F(INTEGERS, cut_link)) /* the ranks at its ends, or none */                                    \
  M(GATE_PASSED, gate_passed, F(INTEGER, key) F(INTEGER, sync_seq) F(INTEGERS, absent))            \
  M(TIMEOUT_DECLINED, timeout_declined, F(INTEGER, key) F(INTEGER, delay_ns))                      \
  M(GATE_CLOSED, gate_closed, F(INTEGER, key))

// Between ranks on different nodes. They also send `heartbeat`, to test their link.
#define RANK_LINK_MESSAGES(M, F)                                                                   \
  M(GATE_LINES, gate_lines,                                                                        \
    F(INTEGER, key)                                                                                \
    F(INTEGER, sync_seq)                                                                           \
    F(INTEGER, step) /* of the exchange; for a channel, its generation */                          \
    F(STRING, lines)) /* see control/gate_lines.h */                                               \
  M(CHANNEL_FAILED, channel_failed,                                                                \
    F(INTEGER, key)                                                                                \
    F(INTEGER, generation)                                                                         \
    F(OPTIONAL_INTEGER, withdrawn_sync_seq) /* a sender asks to take that line back */             \
    F(STRING, failure))                                                                            \
  M(SEND_WITHDRAWN, send_withdrawn, F(INTEGER, key) F(INTEGER, generation))                        \
  M(CHANNEL_LEFT, channel_left, F(INTEGER, key) F(INTEGER, reason))

// Between a Python process of a rank and the supervisor. The process also sends `exception`. With
// checks behind, a Lua rank sends log_opened, log_location and log_stream too.
#define PYTHON_MESSAGES(M, F)                                                                      \
  M(PYTHON_STARTED, python_started, F(INTEGER, slot) F(STRING, folder))                            \
  M(QUERY_STACK, query_stack, F(INTEGER, request_id))                                              \
  M(STACK, stack, F(INTEGER, request_id) F(STRING, text))                                          \
  /* Could another thread make a call while one is blocked in the wait with this record? */        \
  M(QUERY_THREADS, query_threads, F(INTEGER, wait_index))                                          \
  M(THREADS, threads, F(INTEGER, wait_index) F(BOOLEAN, others_may_call))                          \
  /* Ranks in a debugger take turns at standard input. Each but the last is answered with a */     \
  /* debugger_reply: the first when the turn has come, and the second with a line. */              \
  M(DEBUGGER_ENTERED, debugger_entered, F(INTEGER, rank))                                          \
  M(DEBUGGER_READS, debugger_reads, F(INTEGER, rank))                                              \
  M(DEBUGGER_LEFT, debugger_left, F(INTEGER, rank))                                                \
  M(DEBUGGER_REPLY, debugger_reply, F(INTEGER, rank) F(STRING, line))                              \
  /* From log_opened to log_closed, every call of the rank is in its call log. */                  \
  M(LOG_OPENED, log_opened, )                                                                      \
  M(LOG_CLOSED, log_closed, F(STRING, reason))                                                     \
  /* These define the ids that records use. Each is sent before the first such record. */          \
  M(LOG_LOCATION, log_location, F(INTEGER, id) F(STRING, text))                                    \
  M(LOG_STREAM, log_stream,                                                                        \
    F(INTEGER, id)                                                                                 \
    F(STRING, identity) /* the same on all members, and on no other stream with those members */   \
    F(INTEGER, member) /* the sender's index among the members */                                  \
    F(STRING, group)                                                                               \
    F(INTEGERS, member_runs) /* the members, as triples of a first rank, a step and a count */     \
    F(INTEGER, flags)) /* enum stream_flag */

// Between the checker in the hub and the log reader of each node. A key names a stream.
#define CHECKER_MESSAGES(M, F)                                                                     \
  /* A reader answers with what has changed, in the next three messages, and then logs_polled. */  \
  M(POLL_LOGS, poll_logs, )                                                                        \
  M(STREAM, stream, F(INTEGER, key) F(STRING, group) F(INTEGERS, member_runs) F(INTEGER, flags))   \
  M(STREAM_PROGRESS, stream_progress, F(INTEGER, key) F(STRING, members))                          \
  M(CURRENT_CALL, current_call, F(INTEGER, rank) F(STRING, state))                                 \
  M(LOGS_POLLED, logs_polled, F(INTEGER, idle_ms))                                                 \
  /* Asks for a digest of the first `number` calls of each member that has made so many. */        \
  M(QUERY_DIGEST, query_digest, F(INTEGER, key) F(INTEGER, number) F(INTEGER, verified))           \
  M(DIGEST, digest, F(INTEGER, key) F(OPTIONAL_INTEGER, digest) F(BOOLEAN, members_differ))        \
  M(QUERY_CALLS, query_calls, F(INTEGER, key) F(INTEGER, number))                                  \
  M(CALLS, calls, F(INTEGER, key) F(STRING, members))                                              \
  /* A Lua rank waits until all calls so far have been compared. With `awaits_members`, each */    \
  /* member that runs must also make, within the timeout, the calls that this rank is past. */     \
  M(AWAIT_CHECKS, await_checks,                                                                    \
    F(INTEGER, rank)                                                                               \
    F(INTEGER, request_id)                                                                         \
    F(BOOLEAN, awaits_members)                                                                     \
    F(OPTIONAL_INTEGER, timeout_ns))                                                               \
  M(CHECKS_DONE, checks_done, F(INTEGER, rank) F(INTEGER, request_id) F(BOOLEAN, calls_differ))

#define MESSAGE_TYPES(M, F)                                                                        \
  HANDSHAKE_MESSAGES(M, F) AGENT_MESSAGES(M, F) EXTERNAL_RANK_MESSAGES(M, F) SETUP_MESSAGES(M, F)  \
  COMMAND_MESSAGES(M, F) EVENT_MESSAGES(M, F) STORE_MESSAGES(M, F) PEER_MESSAGES(M, F)             \
  PYTHON_MESSAGES(M, F) CHECKER_MESSAGES(M, F) JUDGE_MESSAGES(M, F) RANK_LINK_MESSAGES(M, F)

// clang-format on
