// Promises, reservations and the script's order. launch_order.h explains the rules.
#include "backend/launch_order.h"

#include "base/clock.h"

// How long a call waits for its chance to promise. Members that are less far apart need no rounds.
#define PROMISE_PATIENCE (5 * CLOCK_MILLISECOND)
// The pause between two rounds doubles from the first of these to the second.
#define SHORTEST_PAUSE (8 * CLOCK_MICROSECOND)
#define PAUSE_DOUBLINGS 8

// The flags of the gate's lines. The backends use the lower bits.
enum {
  FLAG_REFUSES = 16,     // this member has not promised, or has not reserved
  FLAG_PASSES_OVER = 32, // it has an open promise to another call
  FLAG_IS_BUSY = 64,     // it has unfinished operations
};

// Only the engine's driver uses these.
static struct launch_turn *promised, *reserved;
static uint64_t promised_at;
static LIST_HEAD(, launch_turn) contenders; // the calls that are taking rounds
static int unfinished;

static pthread_mutex_t issue_lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, launch) unlaunched = TAILQ_HEAD_INITIALIZER(unlaunched);

void launch_order_issue(struct launch *launch) {
  pthread_mutex_lock(&issue_lock);
  TAILQ_INSERT_TAIL(&unlaunched, launch, unlaunched);
  pthread_mutex_unlock(&issue_lock);
}

static bool is_listed(const struct launch *launch) { return launch->unlaunched.tqe_prev != NULL; }

bool launch_order_is_next(const struct launch *launch) {
  pthread_mutex_lock(&issue_lock);
  const struct launch *first = is_listed(launch) ? TAILQ_FIRST(&unlaunched) : launch;
  while (first != launch && launch->is_send && first->is_send) {
    first = TAILQ_NEXT(first, unlaunched);
  }
  pthread_mutex_unlock(&issue_lock);
  return first == launch;
}

void launch_order_withdraw(struct launch *launch) {
  pthread_mutex_lock(&issue_lock);
  if (is_listed(launch)) {
    TAILQ_REMOVE(&unlaunched, launch, unlaunched);
    launch->unlaunched.tqe_prev = NULL;
  }
  pthread_mutex_unlock(&issue_lock);
}

void launch_order_count_unfinished(int change) { unfinished += change; }

int launch_order_unfinished(void) { return unfinished; }

bool launch_order_offer(struct launch_turn *turn, bool may_promise, uint32_t *flags) {
  *flags = FLAG_REFUSES;
  if (!may_promise) {
    return true;
  }
  uint64_t now = clock_now();
  if (!promised && !reserved && LIST_EMPTY(&contenders)) {
    promised = turn;
    promised_at = now;
    *flags = 0;
    return true;
  }
  if (!turn->due) {
    turn->due = (promised ? promised_at : now) + PROMISE_PATIENCE;
  }
  return now >= turn->due;
}

static bool has_rival(const struct launch_turn *turn) {
  const struct launch_turn *other;
  LIST_FOREACH (other, &contenders, contenders) {
    if (other->key < turn->key) {
      return true;
    }
  }
  return false;
}

// The other members may be holding their reservations, so the answer must come soon. It waits only
// for the round of a gate with a greater key, and so never in a cycle.
static void begin_round(struct gate *gate, struct launch_turn *turn) {
  bool yields = has_rival(turn) || (promised && promised->step == TURN_PROMISED);
  if (!yields && reserved && reserved->step == TURN_IN_ROUND) {
    return;
  }
  uint32_t flags = FLAG_REFUSES;
  if (!yields && !reserved) {
    reserved = turn;
    flags = (promised ? FLAG_PASSES_OVER : 0) | (unfinished > 0 ? FLAG_IS_BUSY : 0);
  }
  turn->step = TURN_IN_ROUND;
  gate_publish(gate, flags, NULL);
}

static void end_round(const struct gate *gate, struct launch_turn *turn) {
  if (!(gate->flags & FLAG_REFUSES) &&
      !(gate->flags & FLAG_PASSES_OVER && gate->flags & FLAG_IS_BUSY)) {
    LIST_REMOVE(turn, contenders);
    turn->step = TURN_LAUNCHING;
    return;
  }
  reserved = reserved == turn ? NULL : reserved;
  turn->step = TURN_BETWEEN_ROUNDS;
  turn->due = clock_now() + (SHORTEST_PAUSE << size_min(turn->rounds++, PAUSE_DOUBLINGS));
}

bool launch_order_acquire(struct gate *gate, struct launch_turn *turn) {
  if (turn->step == TURN_OFFERING && promised == turn && !(gate->flags & FLAG_REFUSES)) {
    turn->step = TURN_PROMISED;
  } else if (turn->step == TURN_OFFERING) {
    promised = promised == turn ? NULL : promised;
    *turn = (struct launch_turn){TURN_BETWEEN_ROUNDS, .key = gate->key};
    LIST_INSERT_HEAD(&contenders, turn, contenders);
  }
  if (turn->step == TURN_PROMISED && !reserved) {
    promised = NULL;
    reserved = turn;
    turn->step = TURN_LAUNCHING;
  }
  if (turn->step == TURN_BETWEEN_ROUNDS && clock_now() >= turn->due) {
    begin_round(gate, turn);
  }
  if (turn->step == TURN_IN_ROUND && gate_poll(gate)) {
    end_round(gate, turn);
  }
  return turn->step == TURN_LAUNCHING;
}

void launch_order_release(struct launch_turn *turn) {
  if (turn->step == TURN_BETWEEN_ROUNDS || turn->step == TURN_IN_ROUND) {
    LIST_REMOVE(turn, contenders);
  }
  promised = promised == turn ? NULL : promised;
  reserved = reserved == turn ? NULL : reserved;
  *turn = (struct launch_turn){0};
}
