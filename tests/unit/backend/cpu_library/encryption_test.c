// Tests of the encryption of objects. A broadcast from member 0 to member 1 is recorded as it would
// cross the network, and then played to the receiver.
#include "backend/cpu_library/encryption.h"

#include <stdlib.h>

#include "world.h"

#define OBJECT_BYTES (1200 * KIB) // three rounds
#define PHRASE "a secret phrase "

static const int members[] = {0, 1};
static char object[OBJECT_BYTES], received[OBJECT_BYTES];

struct recording {
  struct buffer bytes;
  size_t first_round_bytes;
  size_t played;
};

static bool record(void *context, const struct transfer *round, struct error *error) {
  struct recording *recording = context;
  if (recording->bytes.length == 0) {
    recording->first_round_bytes = round->input.bytes;
  }
  buffer_append(&recording->bytes, round->input.data, round->input.bytes);
  return true;
}

static bool play(void *context, const struct transfer *round, struct error *error) {
  struct recording *recording = context;
  assert_true(recording->played + round->output.bytes <= recording->bytes.length);
  memcpy(round->output.data, recording->bytes.data + recording->played, round->output.bytes);
  recording->played += round->output.bytes;
  return true;
}

static struct encryption *new_broadcast(int member, uint64_t sequence) {
  struct gate gate = {
      .key = 7, .size = 2, .member = member, .member_slots = members, .sequence = sequence};
  struct transfer transfer = {PATTERN_BROADCAST};
  if (member == 0) {
    transfer.input = (struct span){object, OBJECT_BYTES};
  } else {
    transfer.output = (struct span){memset(received, 0, OBJECT_BYTES), OBJECT_BYTES};
  }
  return encryption_new(&gate, &transfer);
}

// Sends the object as call 1.
static struct recording send_object(void) {
  for (size_t i = 0; i < OBJECT_BYTES; i++) {
    object[i] = PHRASE[i % strlen(PHRASE)];
  }
  struct recording recording = {0};
  struct encryption *sender = new_broadcast(0, 1);
  assert_true(encryption_run(sender, record, &recording, &(struct error){0}));
  encryption_free(sender);
  return recording;
}

// Frees the recording.
static bool is_accepted(struct recording *recording, uint64_t sequence) {
  struct encryption *receiver = new_broadcast(1, sequence);
  struct error error;
  bool accepted = encryption_run(receiver, play, recording, &error);
  if (!accepted) {
    assert_non_null(strstr(error.text, "the object from rank 0 was changed"));
  }
  encryption_free(receiver);
  buffer_free(&recording->bytes);
  return accepted;
}

static void the_object_arrives_and_cannot_be_read_on_the_way(void **state) {
  struct recording recording = send_object();
  assert_null(memmem(recording.bytes.data, recording.bytes.length, PHRASE, strlen(PHRASE)));
  assert_true(is_accepted(&recording, 1));
  assert_memory_equal(received, object, OBJECT_BYTES);
}

static void the_same_call_never_gives_the_same_ciphertext(void **state) {
  struct recording first = send_object();
  struct recording second = send_object();
  assert_memory_not_equal(first.bytes.data + 100, second.bytes.data + 100, 32);
  buffer_free(&first.bytes);
  buffer_free(&second.bytes);
}

static void a_changed_bit_is_refused(void **state) {
  struct recording recording = send_object();
  recording.bytes.data[OBJECT_BYTES - 1] ^= 1;
  assert_false(is_accepted(&recording, 1));
}

static void a_segment_is_refused_at_another_offset(void **state) {
  struct recording recording = send_object();
  size_t bytes = recording.first_round_bytes;
  memcpy(recording.bytes.data + bytes, recording.bytes.data, bytes);
  assert_false(is_accepted(&recording, 1));
}

static void an_object_is_refused_in_another_call(void **state) {
  struct recording recording = send_object();
  assert_false(is_accepted(&recording, 2));
}

static void an_object_is_refused_in_another_job(void **state) {
  struct recording recording = send_object();
  control.shared->key[0] ^= 1;
  assert_false(is_accepted(&recording, 1));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      WORLD_TEST(the_object_arrives_and_cannot_be_read_on_the_way),
      WORLD_TEST(the_same_call_never_gives_the_same_ciphertext),
      WORLD_TEST(a_changed_bit_is_refused),
      WORLD_TEST(a_segment_is_refused_at_another_offset),
      WORLD_TEST(an_object_is_refused_in_another_call),
      WORLD_TEST(an_object_is_refused_in_another_job),
  };
  return cmocka_run_group_tests(tests, world_create, NULL);
}
