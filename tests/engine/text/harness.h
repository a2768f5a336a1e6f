// What the tokenizer's tests share. Each function fails the test if it cannot do its job.
#ifndef LT_TESTS_TEXT_HARNESS_H
#define LT_TESTS_TEXT_HARNESS_H

#include "base/util.h"
#include "text/fields.h"
#include "text/tokenizer.h"

#include <criterion/criterion.h>

#define FIXTURES LT_SOURCE_DIR "/tests/engine/text/fixtures"

#define ASSERT_OK(call)                                          \
    do {                                                         \
        lt_error err;                                            \
        cr_assert_eq(call, LT_OK, "%s: %s", #call, err.message); \
    } while (0)

#define ASSERT_FAILS(call, expected_code, expected_words)                                        \
    do {                                                                                         \
        lt_error err = {0};                                                                      \
        cr_assert_eq(call, expected_code, "wanted `%s`, got `%s`", expected_words, err.message); \
        cr_assert(strstr(err.message, expected_words), "`%s` lacks `%s`", err.message,           \
                  expected_words);                                                               \
    } while (0)

// `name` is inside fixtures/.
json_t *fixture_json(const char *name);
lt_text fixture_text(const char *name);
lt_tokenizer *open_fixture(const char *name);

// A folder for one test: give these to TestSuite as .init and .fini.
extern char scratch[];
void make_scratch(void);
void remove_scratch(void);
// Leaves in it only the tokenizer files of a fixture, or nothing for NULL.
void reset_scratch(const char *fixture);
void write_scratch(const char *name, lt_chars content);
void write_json(const char *name, const json_t *json, size_t flags);
lt_tokenizer *open_scratch(void);
// The folder does not open, and the message has these words.
void assert_refused(lt_code code, const char *words);

void assert_ids(const lt_tokenizer *tokenizer, lt_chars text, lt_text_role role,
                const json_t *expected, const char *label);
// Frees the text.
void assert_text(lt_text text, lt_chars expected, const char *label);
// Holds a tokenizer to the ids that the library gave for every text with a fixture's.
void assert_encodes_like(const lt_tokenizer *tokenizer, const char *fixture);

#endif
