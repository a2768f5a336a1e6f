// What a release of the API has, every later one keeps. proto/released.txt lists it, a line for
// each method, field and enum value, and proto/unreleased.txt lists what has been added since. At a
// release, move the lines of the second to the first.
#include "harness.h"

#include "files/file.h"

#include <google/protobuf/descriptor.pb-c.h>
#include <stdlib.h>

SERVER_SUITE(compatibility);

static void list_enums(FILE *out, const char *scope,
                       Google__Protobuf__EnumDescriptorProto *const *enums, size_t count) {
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < enums[i]->n_value; j++)
            fprintf(out, "value %s.%s.%s = %d\n", scope, enums[i]->name, enums[i]->value[j]->name,
                    enums[i]->value[j]->number);
}

static void list_message(FILE *out, const char *scope,
                         const Google__Protobuf__DescriptorProto *message) {
    const char *name = lt_arena_printf(&arena, "%s.%s", scope, message->name);
    for (size_t i = 0; i < message->n_field; i++) {
        const Google__Protobuf__FieldDescriptorProto *field = message->field[i];
        bool repeated =
            field->label == GOOGLE__PROTOBUF__FIELD_DESCRIPTOR_PROTO__LABEL__LABEL_REPEATED;
        const ProtobufCEnumValue *type = protobuf_c_enum_descriptor_get_value(
            &google__protobuf__field_descriptor_proto__type__descriptor, field->type);
        fprintf(out, "field %s.%s = %d, %s%s%s%s\n", name, field->name, field->number,
                repeated ? "repeated " : "", field->type_name ? field->type_name + 1 : type->name,
                field->has_oneof_index ? ", one of " : "",
                field->has_oneof_index ? message->oneof_decl[field->oneof_index]->name : "");
    }
    list_enums(out, name, message->enum_type, message->n_enum_type);
    for (size_t i = 0; i < message->n_nested_type; i++)
        list_message(out, name, message->nested_type[i]);
}

static void list_file(FILE *out, const Google__Protobuf__FileDescriptorProto *file) {
    for (size_t i = 0; i < file->n_service; i++)
        for (size_t j = 0; j < file->service[i]->n_method; j++) {
            const Google__Protobuf__MethodDescriptorProto *method = file->service[i]->method[j];
            fprintf(out, "method %s.%s.%s takes %s%s, gives %s%s\n", file->package,
                    file->service[i]->name, method->name, method->client_streaming ? "stream " : "",
                    method->input_type + 1, method->server_streaming ? "stream " : "",
                    method->output_type + 1);
        }
    list_enums(out, file->package, file->enum_type, file->n_enum_type);
    for (size_t i = 0; i < file->n_message_type; i++)
        list_message(out, file->package, file->message_type[i]);
}

static char *read_whole(const char *path, size_t *bytes) {
    char *data;
    lt_error err;
    cr_assert_eq(lt_file_read(path, 1 << 24, &data, bytes, &err), LT_OK, "%s", err.message);
    char *kept = lt_arena_copy(&arena, data, *bytes);
    free(data);
    return kept;
}

static void expect_lines_in(const char *lines, const char *text, const char *complaint) {
    const char *whole = lt_arena_printf(&arena, "\n%s", text);
    char *rest = lt_arena_copy(&arena, lines, strlen(lines));
    for (char *line; (line = strtok_r(rest, "\n", &rest));)
        cr_expect(strstr(whole, lt_arena_printf(&arena, "\n%s\n", line)), "%s: %s", complaint,
                  line);
}

Test(compatibility, nothing_released_has_changed_and_all_else_is_listed) {
    size_t bytes;
    const char *descriptors = read_whole(LT_BUILD_DIR "/server/descriptors.bin", &bytes);
    ProtobufCMessage *files;
    lt_error err;
    cr_assert_eq(lt_wire_decode(descriptors, bytes,
                                &google__protobuf__file_descriptor_set__descriptor, LT_WIRE_LENIENT,
                                &arena, &files, &err),
                 LT_OK);
    FILE *out = fopen(LT_BUILD_DIR "/api.txt", "w");
    cr_assert(out);
    list_file(out, ((Google__Protobuf__FileDescriptorSet *)files)->file[0]);
    fclose(out);

    const char *today = read_whole(LT_BUILD_DIR "/api.txt", &bytes);
    const char *released = read_whole(LT_SOURCE_DIR "/proto/released.txt", &bytes);
    cr_assert_gt(bytes, 0);
    const char *added = read_whole(LT_SOURCE_DIR "/proto/unreleased.txt", &bytes);
    expect_lines_in(released, today, "released, and now gone or changed");
    expect_lines_in(added, today, "remove this line from proto/unreleased.txt");
    expect_lines_in(today, lt_arena_printf(&arena, "%s%s", released, added),
                    "add this line to proto/unreleased.txt");
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by `levels`
static bool nests_within(const ProtobufCMessageDescriptor *type, int levels) {
    for (unsigned i = 0; levels > 0 && i < type->n_fields; i++)
        if (type->fields[i].type == PROTOBUF_C_TYPE_MESSAGE &&
            !nests_within(type->fields[i].descriptor, levels - 1))
            return false;
    return levels > 0;
}

// protobuf-c would follow one as deep as a client cared to nest it.
Test(compatibility, no_request_holds_a_recursive_message) {
    cr_assert(nests_within(&layertap__v1__trace_upload_request__descriptor, 8));
    cr_assert(nests_within(&layertap__v1__trace_request__descriptor, 8));
    cr_assert(nests_within(&layertap__v1__tokenize_request__descriptor, 8));
    cr_assert(nests_within(&layertap__v1__describe_request__descriptor, 8));
    cr_assert_not(nests_within(&google__protobuf__descriptor_proto__descriptor, 8));
}
