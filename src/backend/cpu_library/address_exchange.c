// The exchange of addresses, as rounds of all_gather. In the first round the members only say how
// many addresses they have to offer, from which all work out the size of the next round.
#include "backend/cpu_library/address_exchange.h"

#include <stdlib.h>

#define ROUND_OFFER_LIMIT 8

// An offer's receiver is a member of the gate, or one of these.
enum { FOR_NOBODY = -1, FOR_WHOLE_TEAM = -2 };

// What a member sends in one round. The addresses follow the receivers.
struct record {
  int offers_left; // after this round
  int receivers[];
};

static size_t record_bytes(const struct address_exchange *exchange) {
  size_t offer_bytes = sizeof(int) + exchange->team->adapter->address_bytes;
  return size_round_up(sizeof(struct record) + exchange->capacity * offer_bytes, sizeof(int));
}

static struct record *record_of(const struct address_exchange *exchange, int gate_member) {
  return (struct record *)(exchange->records + (size_t)gate_member * record_bytes(exchange));
}

static char *address_in(const struct address_exchange *exchange, struct record *record,
                        size_t offer) {
  char *addresses = (char *)&record->receivers[exchange->capacity];
  return addresses + offer * exchange->team->adapter->address_bytes;
}

static void write_offers(struct address_exchange *exchange, struct record *record) {
  const struct team *team = exchange->team;
  size_t count = 0;
  for (int peer = exchange->next_peer; peer < team->members.size; peer++) {
    if (!team_offers_address(team, peer)) {
      continue;
    }
    if (count == exchange->capacity) {
      record->offers_left++;
      continue;
    }
    record->receivers[count] = team->adapter->pairs ? team->gate_members[peer] : FOR_WHOLE_TEAM;
    memcpy(address_in(exchange, record, count++), team_own_address(team, peer),
           team->adapter->address_bytes);
    exchange->next_peer = peer + 1;
  }
  while (count < exchange->capacity) {
    record->receivers[count++] = FOR_NOBODY;
  }
}

static void read_offers(const struct address_exchange *exchange, const struct gate *gate) {
  const struct team *team = exchange->team;
  for (int peer = 0; peer < team->members.size; peer++) {
    struct record *record = record_of(exchange, team->gate_members[peer]);
    for (size_t i = 0; i < exchange->capacity; i++) {
      if (record->receivers[i] == gate->member || record->receivers[i] == FOR_WHOLE_TEAM) {
        memcpy(team_peer_address(team, peer), address_in(exchange, record, i),
               team->adapter->address_bytes);
      }
    }
  }
}

static void start_round(struct address_exchange *exchange, struct gate *gate, size_t capacity) {
  exchange->capacity = capacity;
  size_t bytes = record_bytes(exchange);
  exchange->records = memory_zeroed((size_t)gate->size + 1, bytes);
  struct record *own = record_of(exchange, gate->size);
  write_offers(exchange, own);
  exchange->transfer = (struct transfer){
      .pattern = PATTERN_ALL_GATHER,
      .input = {(char *)own, bytes, DEVICE_NOT_SHARED},
      .output = {exchange->records, (size_t)gate->size * bytes, DEVICE_NOT_SHARED},
      .part = bytes};
  backend_shm.start(gate, &exchange->transfer);
}

static void free_records(struct address_exchange *exchange) {
  free(exchange->records);
  exchange->records = NULL;
}

void address_exchange_start(struct address_exchange *exchange, struct gate *gate,
                            struct team *team) {
  *exchange = (struct address_exchange){.team = team};
  start_round(exchange, gate, 0);
}

bool address_exchange_poll(struct address_exchange *exchange, struct gate *gate) {
  while (backend_shm.poll(gate, &exchange->transfer) == PROGRESS_DONE) {
    read_offers(exchange, gate);
    size_t most_left = 0;
    for (int member = 0; member < gate->size; member++) {
      most_left = size_max(most_left, (size_t)record_of(exchange, member)->offers_left);
    }
    free_records(exchange);
    if (most_left == 0) {
      return true;
    }
    start_round(exchange, gate, size_min(most_left, ROUND_OFFER_LIMIT));
  }
  return false;
}

void address_exchange_cancel(struct address_exchange *exchange, struct gate *gate) {
  backend_shm.cancel(gate, &exchange->transfer);
  free_records(exchange);
}
