// generate.py writes the samples, and what PyTorch and NumPy say that they hold.
#include "base/util.h"
#include "files/file.h"
#include "files/tensor_file.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define SAMPLES LT_SOURCE_DIR "/tests/engine/files/samples/"

static const char *const samples[] = {
    "state.pt",   "older.pt",     "protocol5.pth", "deflated.pt", "bare.pt",    "untyped.pt",
    "stored.npz", "deflated.npz", "zip64.npz",     "bare.npy",    "arrays.pkl",
};

static lt_code open_sample(const char *name, lt_tensor_file *file, lt_error *err) {
    char path[1024];
    snprintf(path, sizeof path, SAMPLES "%s", name);
    return lt_tensor_file_open(path, file, err);
}

static lt_code open_bytes(const void *data, size_t bytes, lt_tensor_file *file, lt_error *err) {
    const int fd = memfd_create("made", 0);
    cr_assert_eq(write(fd, data, bytes), (ssize_t)bytes);
    return lt_tensor_file_adopt(fd, "made", file, err);
}

static void check_parts_equal_whole(const lt_tensor_file *file, const lt_stored_tensor *tensor) {
    char whole[1024], parts[1024];
    lt_error err;
    cr_assert_eq(lt_tensor_file_read(file, tensor, 0, tensor->bytes, whole, &err), LT_OK);
    const int64_t step = 7 * (int64_t)tensor->element_bytes;
    for (int64_t at = 0; at < tensor->bytes; at += step)
        cr_assert_eq(lt_tensor_file_read(file, tensor, at, lt_min(step, tensor->bytes - at),
                                         parts + at, &err),
                     LT_OK);
    cr_expect(memcmp(whole, parts, (size_t)tensor->bytes) == 0, "%s", tensor->name);
}

Test(tensor_files, hold_what_their_writers_say) {
    lt_error err = {0};
    lt_tensor_file expected, file;
    cr_assert_eq(open_sample("expected.safetensors", &expected, &err), LT_OK, "%s", err.message);
    int checked = 0;
    for (int i = 0; i < LT_COUNT(samples); i++) {
        cr_assert_eq(open_sample(samples[i], &file, &err), LT_OK, "%s", err.message);
        for (const lt_stored_tensor *got = file.tensors; got < file.tensors + file.count; got++) {
            char key[256], values[2][1024];
            snprintf(key, sizeof key, "%s:%s", samples[i], got->name);
            if (strcmp(key, "stored.npz:labels") == 0) {
                cr_expect_neq(lt_tensor_file_read_operand(&file, got, values[0], &err), LT_OK);
                cr_expect(strstr(err.message, "'labels' is not numeric"), "%s", err.message);
                continue;
            }
            const lt_stored_tensor *want = lt_tensor_file_find(&expected, key);
            cr_assert(want && want->dtype == lt_operand_dtype(got) && want->rank == got->rank &&
                          memcmp(want->shape, got->shape, sizeof want->shape) == 0,
                      "%s", key);
            cr_assert_eq(lt_tensor_file_read_operand(&file, got, values[0], &err), LT_OK);
            cr_assert_eq(lt_tensor_file_read_operand(&expected, want, values[1], &err), LT_OK);
            cr_expect(memcmp(values[0], values[1], (size_t)want->bytes) == 0, "%s", key);
            check_parts_equal_whole(&file, got);
            checked++;
        }
        lt_tensor_file_close(&file);
    }
    cr_expect_eq(checked, expected.count);
    lt_tensor_file_close(&expected);
}

Test(tensor_files, refuse_all_else_by_name) {
    static const char *const cases[][2] = {
        {"module.pt", "torch.nn.modules.linear.Linear"},
        {"namespace.pt", "argparse.Namespace"},
        {"sparse.pt", "_rebuild_sparse_tensor"},
        {"negated.pt", "negated"},
        {"twice.pt", "two tensors are named 'a.b'"},
        {"../CMakeLists.txt", "nor one that torch.save or NumPy wrote"},
    };
    lt_error err = {0};
    lt_tensor_file file;
    for (int i = 0; i < LT_COUNT(cases); i++) {
        cr_assert_neq(open_sample(cases[i][0], &file, &err), LT_OK, "%s", cases[i][0]);
        cr_expect(strstr(err.message, cases[i][1]), "%s", err.message);
    }
    static const char call[] = "\x80\x02"
                               "cbuiltins\nprint\n)R.",
                      cycle[] = "\x80\x02]q\0h\0a.";
    cr_assert_neq(open_bytes(call, sizeof call - 1, &file, &err), LT_OK);
    cr_expect(strstr(err.message, "builtins.print"), "%s", err.message);
    cr_assert_neq(open_bytes(cycle, sizeof cycle - 1, &file, &err), LT_OK);
    cr_expect(strstr(err.message, "too deeply nested"), "%s", err.message);

    cr_assert_eq(open_sample("large.npz", &file, &err), LT_OK);
    cr_assert_eq(file.count, 2);
    for (int i = 0; i < file.count; i++) {
        int32_t value;
        cr_assert_neq(lt_tensor_file_read_operand(&file, &file.tensors[i], &value, &err), LT_OK);
        cr_expect(strstr(err.message, "too large"), "%s", err.message);
    }
    lt_tensor_file_close(&file);
}

Test(tensor_files, are_refused_when_cut_short) {
    for (int i = 0; i < LT_COUNT(samples); i++) {
        char path[1024], *data;
        size_t bytes;
        lt_error err = {0};
        lt_tensor_file file;
        snprintf(path, sizeof path, SAMPLES "%s", samples[i]);
        cr_assert_eq(lt_file_read(path, 1 << 20, &data, &bytes, &err), LT_OK);
        for (size_t missing = 1; missing < bytes; missing += 1 + missing / 8)
            cr_assert_neq(open_bytes(data, bytes - missing, &file, &err), LT_OK, "%s less %zu",
                          samples[i], missing);
        free(data);
    }
}

Test(tensor_files, a_compressed_member_is_held_to_its_checksum) {
    char *data;
    size_t bytes;
    lt_error err = {0};
    lt_tensor_file file;
    cr_assert_eq(lt_file_read(SAMPLES "deflated.npz", 1 << 20, &data, &bytes, &err), LT_OK);
    char *entry = memmem(data, bytes, "PK\1\2", 4);
    entry[16] ^= 1;
    cr_assert_eq(open_bytes(data, bytes, &file, &err), LT_DATA_LOSS);
    cr_expect(strstr(err.message, "CRC"), "%s", err.message);
    free(data);
}
