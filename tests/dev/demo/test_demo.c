// ./dev demo's script, on this build. The expected texts are what transformers gives, with hooks.
#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char output[16384];

static void run_demo(void) {
    setenv("SOURCE", LT_SOURCE_DIR, 1);
    setenv("BUILD", LT_BUILD_DIR, 1);
    FILE *demo = popen("\"$SOURCE/.dev/demo.sh\" \"$BUILD\" 2>&1", "r");
    cr_assert_not_null(demo);
    output[fread(output, 1, sizeof output - 1, demo)] = '\0';
    cr_assert_eq(pclose(demo), 0, "%s", output);
}

// That the output has each of these, up to a NULL, in this order.
static void expect_in_order(const char *const *texts) {
    for (const char *rest = output; *texts; texts++) {
        rest = strstr(rest, *texts);
        cr_assert_not_null(rest, "no '%s' at its place in:\n%s", *texts, output);
        rest += strlen(*texts);
    }
}

Test(demo, traces_the_toy_without_the_hub) {
    setenv("HF_HUB_OFFLINE", "1", 1);
    setenv("HF_HUB_CACHE", LT_BUILD_DIR "/no such cache", 1);
    run_demo();
    expect_in_order((const char *[]){"The hub cannot be reached", "-n 5\n", " jumps over the dog.",
                                     "\n2. ", "2 2 2", "\n3. ", "A foxA foxA", NULL});
}

#ifdef LT_PLAIN_BUILD // the others are too slow for GPT-2
Test(demo, moves_the_eiffel_tower_to_rome) {
    run_demo();
    if (strstr(output, "The hub cannot be reached"))
        cr_skip_test("the hub cannot be reached");
    expect_in_order((const char *[]){" Paris,", "\n2. ", " London", "\n3. ", " Rome,", NULL});
}
#endif
