// What the fused attention kernel promises beyond the op cases' numbers.
#include "check/op_cases.h"
#include "harness.h"

#include <stdlib.h>

TestSuite(attention, .fini = close_card);

static void open_invariant(lt_dtype dtype) {
    open_card(dtype);
    close_card();
    assert_ok(lt_cuda_open(&(lt_cuda_options){dtype, .invariant = true}, &card, &err));
    on_card = (lt_context){.backend = card};
}

// On an invariant card these cases also hold each row of a prompt to the bits of that row decoded.
static void run_attention_cases(void) {
    int count = 0;
    for (int i = 0; i < lt_op_case_count(); i++) {
        if (strncmp(lt_op_case_at(i)->name, "attention/", strlen("attention/")) != 0)
            continue;
        assert_ok(lt_op_case_run(lt_op_case_at(i), card, NULL, &err));
        count++;
    }
    cr_expect_gt(count, 0);
}

Test(attention, a_row_keeps_its_bits_with_a_float32_cache) {
    open_invariant(LT_F32);
    run_attention_cases();
}

Test(attention, a_row_keeps_its_bits_in_short_chunks_of_bfloat16) {
    setenv("LAYERTAP_CUDA_TUNING", "attention_chunk_keys=64,attention_blocks=4", 1);
    open_invariant(LT_BF16);
    run_attention_cases();
}

enum { KEYS = 520, ROWS = 48, HEADS = 16, HEAD_DIM = 64, ROW_FLOATS = HEADS * HEAD_DIM };

static lt_tensor noise(int64_t rows, int64_t heads, uint64_t seed) {
    static float values[ROWS * ROW_FLOATS];
    for (int64_t i = 0; i < rows * heads * HEAD_DIM; i++)
        values[i] = (float)(lt_mix(seed << 32 | (uint64_t)i) % 2001) / 1000 - 1;
    return lt_upload(&on_card, values, LT_F32, LT_SHAPE(rows, heads, HEAD_DIM));
}

// Forks of one sequence, decoded. Their 432 chunks have 1.8 MiB of results.
static void decode_forks(float (*out)[ROW_FLOATS]) {
    int32_t slots[KEYS];
    lt_key_row rows[KEYS];
    for (int i = 0; i < KEYS; i++)
        slots[i] = i;
    const lt_tensor table = lt_upload(&on_card, slots, LT_I32, LT_SHAPE(KEYS));
    for (int i = 0; i < KEYS; i++)
        rows[i] = (lt_key_row){lt_data(&table), i};
    lt_attending at = {
        lt_upload(&on_card, rows, LT_BYTE, LT_SHAPE(sizeof rows)),
        lt_empty(&on_card, card->cache_dtype,
                 LT_SHAPE(lt_div_up(KEYS, LT_PAGE_SLOTS), 1, LT_PAGE_SLOTS, 2LL * HEAD_DIM)),
        {.form = {.scale = 1}, .heads = HEADS}};
    lt_cache_write(&on_card, &at, noise(KEYS, 1, 1), noise(KEYS, 1, 2), LT_NO_TENSOR, LT_NO_TENSOR);
    for (int i = 0; i < ROWS; i++)
        rows[i].position = KEYS - 1 - i % 8;
    at.rows = lt_upload(&on_card, rows, LT_BYTE, LT_SHAPE(ROWS * sizeof *rows));
    lt_download(&on_card, out, lt_attention(&on_card, &at, noise(ROWS, HEADS, 3), LT_NO_TENSOR));
    assert_no_failure(&on_card);
    close_card();
}

Test(attention, rows_that_find_no_room_for_their_chunks_come_out_the_same) {
    static float roomy[ROWS][ROW_FLOATS], tight[ROWS][ROW_FLOATS];
    setenv("LAYERTAP_CUDA_TUNING", "attention_chunk_keys=64", 1);
    open_card(LT_F16);
    decode_forks(roomy);

    setenv("LAYERTAP_CUDA_TUNING", "attention_chunk_keys=64,attention_partial_mib=1", 1);
    open_invariant(LT_F16);
    decode_forks(tight);
    cr_expect_arr_eq(tight, roomy, sizeof roomy);

    // Without the promise, such a row is one long chunk.
    open_card(LT_F16);
    decode_forks(tight);
    cr_expect_arr_eq(tight[0], roomy[0], sizeof *roomy);
    cr_expect_arr_neq(tight[ROWS - 1], roomy[ROWS - 1], sizeof *roomy);
    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < ROW_FLOATS; i++)
            cr_assert_float_eq(tight[row][i], roomy[row][i], 0x1p-10);
}
