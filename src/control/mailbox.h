// What ranks on other nodes have sent for each gate. A message may come long before this rank
// reaches its gate. All functions but the first two need the lock of control/rank_link.h.
#pragma once

#include <sys/queue.h>

#include "control/gate.h"
#include "control/rank_link.h"

// The lines of some members at one synchronisation, as gate_lines.h encodes them.
struct mail {
  int slot; // of the sender
  uint32_t sync_seq;
  uint64_t step; // of the exchange; for a channel, its generation
  STAILQ_ENTRY(mail) next;
  size_t bytes;
  char lines[];
};

// The other end of a channel has failed these generations, all in the same way.
struct failed_generations {
  uint64_t first, last;
  struct failure *failure;
  STAILQ_ENTRY(failed_generations) next;
};

struct mailbox {
  uint64_t key;
  STAILQ_HEAD(, mail) mail;
  // The rest is only for channels. See gate_channel.c.
  STAILQ_HEAD(, failed_generations) failures;
  uint64_t generation; // the one that this rank is in
  uint32_t accepted;   // the latest synchronisation of it that the receiver has let pass
  bool is_withdrawn;   // the receiver has let the sender give up in this generation
  enum gate_leave_reason peer_leave_reason;
};

// Connects a rank that has just joined the control memory to the other nodes, if there are any.
bool mailbox_start(struct error *error);
// Ends that, before the rank leaves the control memory.
void mailbox_stop(void);

// Finds or makes the mailbox of a gate.
struct mailbox *mailbox_open(uint64_t key);
// Drops the mailbox of a gate that this rank has left, and the messages that are still on their
// way.
void mailbox_close(uint64_t key);
// Removes that mail, for the caller to free. Returns NULL if it has not come.
struct mail *mailbox_take(struct mailbox *mailbox, uint32_t sync_seq, uint64_t step);
// Whether the sender of a channel has come to that synchronisation, or has failed the generation.
bool mailbox_has_news(uint64_t key, uint32_t sync_seq);
// The other end's failure of the current generation of a channel, or NULL.
const struct failure *mailbox_failure(const struct mailbox *mailbox);
// Moves on to the next generation of a channel.
void mailbox_renew(struct mailbox *mailbox);
