// Sorts the messages from other nodes by gate, and answers a sender that asks to give up.
#include "control/mailbox.h"

#include <search.h>
#include <stdlib.h>

#include "control/doorbell.h"

// The keys of the gates that were left last. Messages for older ones are no longer on their way.
#define CLOSED_KEYS 4096

static void *mailboxes;
static uint64_t closed_keys[CLOSED_KEYS];
static size_t closed_count;

static struct mailbox *find(uint64_t key) {
  struct mailbox **found = tfind(&key, &mailboxes, key_compare);
  return found ? *found : NULL;
}

struct mailbox *mailbox_open(uint64_t key) {
  struct mailbox *mailbox = find(key);
  if (!mailbox) {
    mailbox = memory_zeroed(1, sizeof *mailbox);
    mailbox->key = key;
    STAILQ_INIT(&mailbox->mail);
    STAILQ_INIT(&mailbox->failures);
    (void)tsearch(mailbox, &mailboxes, key_compare);
  }
  return mailbox;
}

// Returns NULL for a gate that this rank has left.
static struct mailbox *open_for_message(long long key) {
  struct mailbox *mailbox = find((uint64_t)key);
  for (size_t i = 0; !mailbox && i < size_min(closed_count, CLOSED_KEYS); i++) {
    if (closed_keys[i] == (uint64_t)key) {
      return NULL;
    }
  }
  return mailbox ? mailbox : mailbox_open((uint64_t)key);
}

static void drop_mail_before(struct mailbox *mailbox, uint64_t step) {
  for (struct mail *mail; (mail = STAILQ_FIRST(&mailbox->mail)) && mail->step < step;) {
    STAILQ_REMOVE_HEAD(&mailbox->mail, next);
    free(mail);
  }
}

static void drop_failures_before(struct mailbox *mailbox, uint64_t generation) {
  for (struct failed_generations *run;
       (run = STAILQ_FIRST(&mailbox->failures)) && run->last < generation;) {
    STAILQ_REMOVE_HEAD(&mailbox->failures, next);
    free(run->failure);
    free(run);
  }
}

static void free_mailbox(void *mailbox) {
  drop_mail_before(mailbox, UINT64_MAX);
  drop_failures_before(mailbox, UINT64_MAX);
  free(mailbox);
}

void mailbox_close(uint64_t key) {
  struct mailbox *mailbox = find(key);
  if (mailbox) {
    (void)tdelete(&key, &mailboxes, key_compare);
    free_mailbox(mailbox);
  }
  closed_keys[closed_count++ % CLOSED_KEYS] = key;
}

struct mail *mailbox_take(struct mailbox *mailbox, uint32_t sync_seq, uint64_t step) {
  struct mail *mail;
  STAILQ_FOREACH (mail, &mailbox->mail, next) {
    if (mail->sync_seq == sync_seq && mail->step == step) {
      STAILQ_REMOVE(&mailbox->mail, mail, mail, next);
      break;
    }
  }
  return mail;
}

const struct failure *mailbox_failure(const struct mailbox *mailbox) {
  const struct failed_generations *run = STAILQ_FIRST(&mailbox->failures);
  return run && run->first <= mailbox->generation ? run->failure : NULL;
}

bool mailbox_has_news(uint64_t key, uint32_t sync_seq) {
  const struct mailbox *mailbox = find(key);
  if (!mailbox) {
    return false;
  }
  const struct mail *mail = STAILQ_FIRST(&mailbox->mail);
  while (mail && (mail->sync_seq != sync_seq || mail->step != mailbox->generation)) {
    mail = STAILQ_NEXT(mail, next);
  }
  return mail || mailbox_failure(mailbox);
}

void mailbox_renew(struct mailbox *mailbox) {
  mailbox->generation++;
  mailbox->accepted = 0;
  mailbox->is_withdrawn = false;
  drop_mail_before(mailbox, mailbox->generation);
  drop_failures_before(mailbox, mailbox->generation);
}

static void take_lines(int slot, const struct message_gate_lines *message) {
  struct mailbox *mailbox = open_for_message(message->key);
  if (mailbox && (uint64_t)message->step >= mailbox->generation) {
    struct mail *mail = memory_resize(NULL, sizeof *mail + message->lines.length);
    *mail = (struct mail){slot, (uint32_t)message->sync_seq, (uint64_t)message->step,
                          .bytes = message->lines.length};
    memcpy(mail->lines, message->lines.data, mail->bytes);
    STAILQ_INSERT_TAIL(&mailbox->mail, mail, next);
  }
}

// A rank that polls with a timeout fails one generation after another, so those share an entry.
static void keep_failure(struct mailbox *mailbox, uint64_t generation, struct failure *failure) {
  struct failed_generations *last = STAILQ_FIRST(&mailbox->failures);
  while (last && STAILQ_NEXT(last, next)) {
    last = STAILQ_NEXT(last, next);
  }
  if (last && last->last + 1 == generation && failure_repeats(last->failure, failure)) {
    last->last = generation;
    free(failure);
    return;
  }
  struct failed_generations *run = memory_zeroed(1, sizeof *run);
  *run = (struct failed_generations){generation, generation, failure};
  STAILQ_INSERT_TAIL(&mailbox->failures, run, next);
}

// A withdrawn line is dropped, unless the synchronisation has passed. The receiver's own line is
// then on its way to the sender. So is its own failure, if it has left that generation.
static void take_failure(int slot, const struct message_channel_failed *message) {
  struct mailbox *mailbox = open_for_message(message->key);
  uint64_t generation = (uint64_t)message->generation;
  bool asks = message->withdrawn_sync_seq != MESSAGE_NONE;
  if (!mailbox || generation < mailbox->generation ||
      (asks && generation == mailbox->generation &&
       mailbox->accepted == (uint32_t)message->withdrawn_sync_seq)) {
    return;
  }
  struct failure *failure = failure_read(message->failure, 2, control.shared->world_size);
  if (failure) {
    keep_failure(mailbox, generation, failure);
  }
  if (asks) {
    free(mailbox_take(mailbox, (uint32_t)message->withdrawn_sync_seq, generation));
    rank_link_send(slot,
                   MESSAGE(send_withdrawn, .key = message->key, .generation = message->generation));
  }
}

static void take_message(int slot, const union message *message) {
  struct mailbox *mailbox;
  if (message->type == MESSAGE_GATE_LINES) {
    take_lines(slot, &message->gate_lines);
  } else if (message->type == MESSAGE_CHANNEL_FAILED) {
    take_failure(slot, &message->channel_failed);
  } else if (message->type == MESSAGE_SEND_WITHDRAWN &&
             (mailbox = find((uint64_t)message->send_withdrawn.key))) {
    mailbox->is_withdrawn |= (uint64_t)message->send_withdrawn.generation == mailbox->generation;
  } else if (message->type == MESSAGE_CHANNEL_LEFT &&
             (unsigned long long)message->channel_left.reason < GATE_LEAVE_REASON_COUNT &&
             (mailbox = open_for_message(message->channel_left.key))) {
    mailbox->peer_leave_reason = (enum gate_leave_reason)message->channel_left.reason;
  }
}

bool mailbox_start(struct error *error) {
  return control.shared->node_count == 1 ||
         (doorbell_open(error) && rank_link_start(take_message, error));
}

void mailbox_stop(void) {
  rank_link_stop();
  tdestroy(mailboxes, free_mailbox);
  mailboxes = NULL;
  closed_count = 0;
}
