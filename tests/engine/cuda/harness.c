#include "harness.h"

#include <stdlib.h>

lt_backend *card;
lt_context on_card;
lt_error err;

void open_card(lt_dtype dtype) {
    open_card_with((lt_cuda_options){dtype});
}

void open_card_with(lt_cuda_options options) {
    setenv("LAYERTAP_CUDA_UNCACHED", "1", 0); // so that each buffer has guards of its own
    lt_code code = lt_cuda_open(&options, &card, &err);
    if (code == LT_UNAVAILABLE && !lt_cuda_is_emulated())
        cr_skip_test("no GPU");
    assert_ok(code);
    on_card = (lt_context){.backend = card};
}

void close_card(void) {
    lt_context_free(&on_card);
    if (card)
        card->close(card);
    card = NULL;
}

void set_emulator(const char *variable, const char *value) {
    if (!lt_cuda_is_emulated())
        cr_skip_test("needs the emulator");
    setenv(variable, value, 1);
}

void finish(void) {
    uint64_t fence;
    assert_ok(card->fence(card, &fence, &err));
    assert_ok(card->wait(card, fence, &err));
}
