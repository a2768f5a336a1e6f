// Arenas, their lists and maps.
#include "base/map.h"
#include "base/util.h"

#include <criterion/criterion.h>
#include <stdalign.h>
#include <string.h>

Test(arena, allocations_are_zeroed_aligned_and_apart) {
    lt_arena arena = {0};
    unsigned char *blocks[60];
    size_t sizes[LT_COUNT(blocks)], wrong = 0;
    for (int i = 0; i < LT_COUNT(blocks); i++) {
        sizes[i] = lt_mix((uint64_t)i) % (i % 20 == 9 ? 2000000 : 3000);
        blocks[i] = LT_NEW(&arena, unsigned char, sizes[i]);
        cr_assert(blocks[i] && (uintptr_t)blocks[i] % alignof(max_align_t) == 0);
        for (size_t j = 0; j < sizes[i]; j++)
            wrong += blocks[i][j] != 0;
        memset(blocks[i], i + 1, sizes[i]);
    }
    for (int i = 0; i < LT_COUNT(blocks); i++)
        for (size_t j = 0; j < sizes[i]; j++)
            wrong += blocks[i][j] != i + 1;
    cr_expect_eq(wrong, 0);
    cr_expect_str_eq(lt_arena_printf(&arena, "%s %d", "block", 7), "block 7");
    cr_expect_str_eq(lt_arena_copy(&arena, "abcdef", 3), "abc");
    cr_expect(!lt_arena_alloc(&arena, SIZE_MAX / 2, 4) && !arena.over_limit);
    lt_arena_free(&arena);
}

Test(arena, a_limit_refuses_and_outlasts_freeing) {
    lt_arena arena = {.limit = 1024};
    for (int round = 0; round < 2; round++) {
        cr_expect(LT_NEW(&arena, char, 1000) && !arena.over_limit);
        cr_expect(!LT_NEW(&arena, char, 100) && arena.over_limit);
        lt_arena_free(&arena);
    }
}

Test(arena, a_list_keeps_its_items_when_it_cannot_grow) {
    lt_arena arena = {.limit = 4096};
    LT_LIST(int) list = {0};
    for (int *item; (item = LT_PUSH(&arena, &list));)
        *item += list.count;
    cr_assert_geq(list.count, 256);
    for (int i = 0; i < list.count; i++)
        cr_assert_eq(list.items[i], i + 1);
    lt_arena_free(&arena);
}

Test(map, keys_are_copied_bytes_of_any_length) {
    static char values[3000];
    lt_arena arena = {0};
    lt_map map = {0};
    cr_expect_null(lt_map_get(&map, "", 0));
    for (int key = 0; key < LT_COUNT(values); key++)
        *lt_map_slot(&map, &arena, &key, sizeof key) = &values[key];
    int wrong = 0;
    for (int key = 0; key < 2 * LT_COUNT(values); key++)
        wrong +=
            lt_map_get(&map, &key, sizeof key) != (key < LT_COUNT(values) ? &values[key] : NULL);
    cr_expect_eq(wrong, 0);
    cr_expect_eq(*lt_map_slot(&map, &arena, &(int){0}, sizeof(int)), values);
    cr_expect_null(*lt_map_slot(&map, &arena, "\0\0", 3));
    *lt_map_slot(&map, &arena, "", 0) = &map;
    cr_expect(lt_map_get(&map, "", 0) == &map && map.count == LT_COUNT(values) + 2);
    lt_arena_free(&arena);
}

Test(map, a_full_arena_loses_no_key) {
    lt_arena arena = {.limit = 2000};
    lt_map map = {0};
    int count = 0;
    for (void **slot; (slot = lt_map_slot(&map, &arena, &count, sizeof count)); count++)
        *slot = &map;
    cr_assert(count > 8 && arena.over_limit);
    for (int key = 0; key <= count; key++)
        cr_expect_eq(lt_map_get(&map, &key, sizeof key), key < count ? &map : NULL);
    lt_arena_free(&arena);
}
