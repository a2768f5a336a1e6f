// Allocation, uploads, downloads and packing.
#include "harness.h"

#include <pthread.h>
#include <stdlib.h>

TestSuite(memory, .fini = close_card);

static uint8_t *pattern(int64_t bytes, uint64_t seed) {
    uint8_t *data = malloc((size_t)bytes + 8);
    cr_assert_not_null(data);
    for (int64_t i = 0; i < bytes; i += 8) {
        uint64_t bits = lt_mix(seed << 32 ^ (uint64_t)i);
        memcpy(data + i, &bits, sizeof bits);
    }
    return data;
}

static char *uploaded(const void *data, int64_t bytes) {
    char *buffer = card->allocate(card, bytes);
    cr_assert_not_null(buffer);
    cr_assert_eq((uintptr_t)buffer % 64, 0);
    assert_ok(card->upload(card, buffer, data, bytes, &err));
    return buffer;
}

// More of them than a launch, a chunk or the ring of fences holds, at every alignment.
static void check_many_small_buffers(int count) {
    enum { MOST = 90 };
    uint8_t *want = pattern(count * MOST, 1), *got = calloc((size_t)count, MOST);
    cr_assert_not_null(got);
    uint64_t fence = 0, first_fence = 0;
    for (int first = 0; first < count; first += 500) {
        char *buffers[500];
        for (int i = 0; i < 500; i++)
            buffers[i] = uploaded(want + (first + i) * MOST, MOST);
        for (int i = 0; i < 500; i++) {
            uint8_t *to = got + (first + i) * MOST;
            assert_ok(card->download(card, to, buffers[i], i % MOST, &err));
            assert_ok(
                card->download(card, to + i % MOST, buffers[i] + i % MOST, MOST - i % MOST, &err));
            card->free(card, buffers[i], MOST);
        }
    }
    assert_ok(card->fence(card, &first_fence, &err));
    for (int i = 0; i < 40; i++)
        assert_ok(card->fence(card, &fence, &err));
    cr_expect_eq(fence, first_fence + 40);
    assert_ok(card->wait(card, first_fence, &err));
    cr_expect_arr_eq(got, want, (size_t)count * MOST);
    free(want);
    free(got);
}

Test(memory, thousands_of_sources_may_be_freed_right_after_their_downloads) {
    open_card(LT_F32);
    check_many_small_buffers(9000);
}

Test(memory, and_their_memory_given_out_again) {
    setenv("LAYERTAP_CUDA_UNCACHED", "0", 1);
    open_card(LT_F32);
    check_many_small_buffers(9000);
}

Test(memory, a_driver_without_pools_works_too) {
    set_emulator("LAYERTAP_EMULATOR_POOLS", "0");
    open_card(LT_F32);
    check_many_small_buffers(500);
}

Test(memory, transfers_larger_than_the_staging_rings) {
    open_card(LT_F32);
    const int64_t bytes = (70 << 20) + 13;
    uint8_t *want = pattern(bytes, 2), *got = calloc(1, bytes);
    cr_assert_not_null(got);
    char *buffer = uploaded(want, bytes);
    assert_ok(card->download(card, got, buffer, 5, &err));
    assert_ok(card->download(card, got + 5, buffer + 5, bytes - 5, &err));
    card->free(card, buffer, bytes);
    finish();
    cr_expect_eq(memcmp(got, want, bytes), 0);
    free(want);
    free(got);
}

Test(memory, a_download_has_the_values_of_its_moment) {
    open_card(LT_F32);
    lt_tensor counter = lt_upload(&on_card, &(float){0}, LT_F32, LT_SHAPE(1));
    float got[12] = {0};
    uint64_t fences[12];
    for (int i = 0; i < 12; i++) {
        if (i % 2)
            lt_with_number(&on_card, LT_FN_ADD, counter, 1, counter);
        else
            assert_ok(card->upload(card, lt_data(&counter), &(float){(float)i + 1}, 4, &err));
        assert_ok(card->download(card, &got[i], lt_data(&counter), 4, &err));
        if (i % 3 == 2)
            assert_ok(card->fence(card, &fences[i], &err));
    }
    assert_no_failure(&on_card);
    for (int i = 0; i < 12; i++) {
        assert_ok(card->wait(card, fences[i / 3 * 3 + 2], &err));
        cr_expect_eq(got[i], (float)i + 1);
    }
}

Test(memory, running_out_leaves_the_card_usable) {
    open_card(LT_F32);
    int64_t room = card->free_bytes(card);
    cr_assert_gt(room, 0);
    lt_empty(&on_card, LT_BYTE, LT_SHAPE(room + (1LL << 40)));
    cr_expect_eq(on_card.error.code, LT_RESOURCE_EXHAUSTED);
    on_card.error = (lt_error){0};
    float got;
    lt_download(&on_card, &got, lt_reduce(&on_card, LT_SUM, lt_full(&on_card, 2, LT_SHAPE(9)), 1));
    assert_no_failure(&on_card);
    cr_expect_eq(got, 18);
}

static void check_the_last_bytes(const char *uncached) {
    setenv("LAYERTAP_CUDA_UNCACHED", uncached, 1);
    set_emulator("LAYERTAP_EMULATOR_MEMORY_MIB", "176");
    open_card(LT_F32);
    int64_t room = card->free_bytes(card);
    char *all = card->allocate(card, room), got = 0;
    cr_assert_not_null(all);
    cr_expect_eq(card->free_bytes(card), 0);
    cr_expect_null(card->allocate(card, 1), "the driver's margin is kept");
    assert_ok(card->upload(card, all, "x", 1, &err));
    assert_ok(card->download(card, &got, all, 1, &err));
    card->free(card, all, room);
    all = card->allocate(card, room);
    cr_expect_not_null(all);
    card->free(card, all, room);
    finish();
    cr_expect_eq(got, 'x');
    cr_expect_eq(card->free_bytes(card), room);
}

Test(memory, a_buffer_freed_behind_a_download_is_found_when_needed) {
    check_the_last_bytes("1");
}

Test(memory, and_so_it_is_in_the_heap) {
    check_the_last_bytes("0");
}

// Each buffer has its number at both ends, which a neighbour that overlapped it would spoil.
Test(memory, the_heap_keeps_buffers_apart_and_gives_all_back) {
    setenv("LAYERTAP_CUDA_UNCACHED", "0", 1);
    set_emulator("LAYERTAP_EMULATOR_MEMORY_MIB", "230");
    open_card(LT_F32);
    const int64_t room = card->free_bytes(card);
    enum { LIVE = 60, TURNS = 3000 };
    struct {
        int32_t *data, number;
        int64_t count;
    } live[LIVE] = {0};
    static int32_t want[TURNS + LIVE][2], got[TURNS + LIVE][2];
    for (int32_t turn = 0; turn < TURNS + LIVE; turn++) {
        uint64_t bits = lt_mix((uint64_t)turn);
        int at = turn < TURNS ? (int)(bits % LIVE) : turn - TURNS;
        for (int end = 0; live[at].data && end < 2; end++) {
            want[turn][end] = live[at].number;
            assert_ok(card->download(card, &got[turn][end],
                                     live[at].data + end * (live[at].count - 1), 4, &err));
        }
        card->free(card, live[at].data, 4 * live[at].count);
        if (turn >= TURNS)
            continue;
        live[at].number = turn + 1;
        live[at].count = 1 + (int64_t)((bits >> 32) % (2U << (bits >> 8) % 19));
        cr_assert_not_null(live[at].data = card->allocate(card, 4 * live[at].count));
        for (int end = 0; end < 2; end++)
            assert_ok(card->upload(card, live[at].data + end * (live[at].count - 1),
                                   &live[at].number, 4, &err));
    }
    finish();
    cr_expect_arr_eq(got, want, sizeof want);
    cr_expect_eq(card->free_bytes(card), room);
    void *all = card->allocate(card, room);
    cr_expect_not_null(all, "the small buffers' segments go back to the driver");
    card->free(card, all, room);
}

// Uploads, strided copies and downloads that overlap at random, against the same on the host.
Test(memory, small_copies_that_share_launches_keep_their_order) {
    open_card(LT_F32);
    enum { SIZE = 3000, TURNS = 4000, MOST = 40 };
    static float host[SIZE], want[TURNS][MOST], got[TURNS][MOST];
    lt_tensor all = lt_upload(&on_card, host, LT_F32, LT_SHAPE(SIZE));
    for (int turn = 0; turn < TURNS; turn++) {
        uint64_t bits = lt_mix((uint64_t)turn);
        int count = 1 + (int)(bits % MOST), step = (int)((bits >> 8) % 5) - 2;
        int from = 2 * MOST + (int)((bits >> 16) % (SIZE - 4 * MOST)),
            to = (int)((bits >> 40) % (SIZE - MOST));
        float values[MOST];
        for (int i = 0; i < count; i++)
            values[i] = turn % 3 == 0 ? (float)(turn * MOST + i) : host[from + i * step];
        lt_tensor part = lt_slice(all, 0, to, count, 1);
        if (turn % 3 == 0)
            assert_ok(card->upload(card, lt_data(&part), values, 4 * count, &err));
        else if (turn % 3 == 1)
            lt_copy(&on_card, part, lt_slice(all, 0, from, count, step));
        else
            assert_ok(card->download(card, got[turn], lt_data(&part), 4 * count, &err));
        if (turn % 3 == 2)
            memcpy(want[turn], host + to, 4 * (size_t)count);
        else
            memcpy(host + to, values, 4 * (size_t)count);
    }
    assert_no_failure(&on_card);
    finish();
    cr_expect_arr_eq(got, want, sizeof want);
}

Test(memory, a_call_refused_for_its_arguments_leaves_the_card_usable) {
    set_emulator("LAYERTAP_CUDA_UNCACHED", "1");
    open_card(LT_F32);
    const int64_t bytes = 1 << 20;
    uint8_t *data = pattern(bytes, 3), got = 0;
    char *small = uploaded(data, 1);
    cr_expect_eq(card->upload(card, small, data, bytes, &err), LT_UNKNOWN);
    assert_ok(card->download(card, &got, small, 1, &err));
    finish();
    cr_expect_eq(got, data[0]);
    card->free(card, small, 1);
    free(data);
}

enum { ROWS = 1100, COLUMNS = 520 };

typedef struct {
    const lt_tensor *matrix;
    lt_host_matrix part;
    lt_error err;
} packing;

static void *pack_part(void *argument) {
    packing *job = argument;
    card->pack(card, job->matrix, &job->part, &job->err);
    return NULL;
}

Test(memory, threads_pack_parts_of_a_matrix_at_once) {
    open_card(LT_F32);
    static float transposed[COLUMNS][ROWS];
    static uint16_t want[ROWS][COLUMNS], got[ROWS][COLUMNS];
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        transposed[i % COLUMNS][i / COLUMNS] = (float)(lt_mix((uint64_t)i) % 100000) / 7;
        want[i / COLUMNS][i % COLUMNS] = lt_float_to_bf16(transposed[i % COLUMNS][i / COLUMNS]);
    }
    lt_tensor matrix = lt_empty_packed(&on_card, LT_BF16, ROWS, COLUMNS);
    packing jobs[] = {
        {&matrix, {want, LT_BF16, 520, COLUMNS, COLUMNS, 1, 0, 0}},
        {&matrix, {&want[520][0], LT_BF16, ROWS - 520, 3, COLUMNS, 1, 520, 0}},
        {&matrix, {&transposed[3][520], LT_F32, ROWS - 520, COLUMNS - 3, 1, ROWS, 520, 3}},
    };
    pthread_t threads[LT_COUNT(jobs)];
    for (int i = 0; i < LT_COUNT(jobs); i++)
        cr_assert_eq(pthread_create(&threads[i], NULL, pack_part, &jobs[i]), 0);
    for (int i = 0; i < LT_COUNT(jobs); i++) {
        pthread_join(threads[i], NULL);
        cr_expect_eq(jobs[i].err.code, LT_OK, "%s", jobs[i].err.message);
    }
    lt_download(&on_card, got, matrix);
    assert_no_failure(&on_card);
    cr_expect_eq(memcmp(got, want, sizeof want), 0);
}
