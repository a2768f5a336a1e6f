// Linked into a copy of the command, this notes each request and each attempt to send one, as a
// line of the file `.requests`. The linker's --wrap sends the library's calls here.
#include "cli/harvest/digest.h"
#include "lib/client.h"
#include "wire/wire.h"

#include <stdio.h>
#include <stdlib.h>

grpc_byte_buffer *pack(const ProtobufCMessage *message) __asm__("__real_lt_wire_pack");
grpc_byte_buffer *record_pack(const ProtobufCMessage *message) __asm__("__wrap_lt_wire_pack");
client_replica *take(layertap_client *client) __asm__("__real_client_take_replica");
client_replica *record_take(layertap_client *client) __asm__("__wrap_client_take_replica");

static void record(const char *line) {
    FILE *file = fopen(".requests", "ae");
    if (!file || fprintf(file, "%s\n", line) < 0 || fclose(file) != 0)
        abort();
}

grpc_byte_buffer *record_pack(const ProtobufCMessage *message) {
    uint8_t *bytes = malloc(protobuf_c_message_get_packed_size(message) + 1);
    if (!bytes)
        abort();
    cli_digest digest = {0};
    cli_digest_chain(&digest, 'r', bytes, protobuf_c_message_pack(message, bytes));
    free(bytes);
    record(digest.text);
    return pack(message);
}

client_replica *record_take(layertap_client *client) {
    record("attempt");
    return take(client);
}
