// What may and may not happen while a graph records. The self-test replays a whole step.
#include "harness.h"

TestSuite(graphs, .fini = close_card);

static float first_of(lt_tensor tensor) {
    float value = -1;
    lt_download(&on_card, &value, lt_slice(tensor, 0, 0, 1, 1));
    assert_no_failure(&on_card);
    return value;
}

static lt_tensor counter(void) {
    return lt_upload(&on_card, &(float){0}, LT_F32, LT_SHAPE(1));
}

Test(graphs, recording_runs_nothing_and_a_graph_outlives_its_handle) {
    open_card(LT_F32);
    lt_tensor count = counter();
    void *graph;
    assert_ok(card->graphs->begin(card, &err));
    lt_with_number(&on_card, LT_FN_ADD, count, 1, count);
    assert_ok(card->graphs->end(card, &graph, &err));
    cr_expect_eq(first_of(count), 0);
    for (int i = 0; i < 3; i++)
        assert_ok(card->graphs->launch(card, graph, &err));
    card->graphs->destroy(card, graph);
    cr_expect_eq(first_of(count), 3);
}

Test(graphs, what_cannot_be_recorded_is_refused_and_harms_nothing) {
    open_card(LT_F32);
    lt_tensor count = counter();
    void *graph, *spare = card->allocate(card, 64);
    float value = 5;
    uint64_t fence;
    assert_ok(card->graphs->begin(card, &err));
    cr_expect_null(card->allocate(card, 4));
    cr_expect_eq(card->upload(card, lt_data(&count), &value, 4, &err), LT_FAILED_PRECONDITION);
    cr_expect_eq(card->download(card, &value, lt_data(&count), 4, &err), LT_FAILED_PRECONDITION);
    cr_expect_eq(card->fence(card, &fence, &err), LT_FAILED_PRECONDITION);
    card->free(card, spare, 64);
    lt_with_number(&on_card, LT_FN_ADD, count, 1, count);
    assert_ok(card->graphs->end(card, &graph, &err));
    assert_ok(card->graphs->launch(card, graph, &err));
    cr_expect_eq(first_of(count), 1);
    card->graphs->destroy(card, graph);
}

Test(graphs, no_room_for_a_graph_leaves_eager_work_possible) {
    set_emulator("LAYERTAP_EMULATOR_GRAPHS", "0");
    open_card(LT_F32);
    lt_tensor count = counter();
    void *graph;
    assert_ok(card->graphs->begin(card, &err));
    lt_with_number(&on_card, LT_FN_ADD, count, 1, count);
    cr_expect_eq(card->graphs->end(card, &graph, &err), LT_RESOURCE_EXHAUSTED);
    cr_expect_null(graph);
    lt_with_number(&on_card, LT_FN_ADD, count, 2, count);
    cr_expect_eq(first_of(count), 2);
}
