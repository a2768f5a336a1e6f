// Files as people save them give what clean ones give, or a message with the line and the cause.
#include "cli/formats/npy.h"
#include "cli/formats/operand.h"
#include "cli/inputs.h"
#include "cli/show/columns.h"
#include "cli/show/escape.h"
#include "cli/show/terminal.h"
#include "harness.h"

TestSuite(formats, .init = enter_scratch, .fini = leave_scratch);

#define BYTES(literal) literal, sizeof(literal) - 1

static void write_npy(int version, const char *header, const char *data, size_t bytes) {
    cli_buffer file = {0};
    uint32_t length = (uint32_t)strlen(header);
    cli_buffer_add(&file, BYTES(CLI_NPY_MAGIC));
    cli_buffer_add(&file, (char[]){(char)version, 0}, 2);
    cli_buffer_add(&file, &length, version == 1 ? 2 : 4);
    cli_buffer_add(&file, header, length);
    cli_buffer_add(&file, data, bytes);
    write_bytes("a.npy", file.data, file.bytes);
    cli_buffer_keep(&file);
}

static const char *header_of(const char *type, const char *order, const char *shape) {
    return CLI_FORMAT("{'descr': '%s', 'fortran_order': %s, 'shape': %s, }  \n", type, order,
                      shape);
}

static const char *shown(cli_array array) {
    layertap_value value = {
        .dtype = array.dtype, .data = array.data, .bytes = (size_t)cli_array_bytes(&array)};
    const char *text = CLI_FORMAT("%s%s", layertap_dtype_name(array.dtype),
                                  cli_format_shape(array.rank, array.shape));
    for (int64_t i = 0; i < cli_array_count(&array); i++)
        text = CLI_FORMAT("%s %g", text, layertap_value_at(&value, (size_t)i));
    return text;
}

static void expect_bad_operand(const char *spec, const char *words) {
    lt_error err;
    cr_assert_eq(cli_operands_add(spec, &(cli_arrays){0}, &err), LT_INVALID_ARGUMENT, "%s", words);
    expect_text(err.message, words);
}

Test(formats, reads_npy_in_every_ordinary_form) {
    static const struct {
        const char *type, *order, *shape, *data;
        size_t bytes;
        const char *want;
    } CASES[] = {
        {"<f4", "False", "(2,)", BYTES("\0\0\x80\x3f\0\0\x20\xc0"), "float32[2] 1 -2.5"},
        {">f4", "False", "(2,)", BYTES("\x3f\x80\0\0\xc0\x20\0\0"), "float32[2] 1 -2.5"},
        {"<f8", "False", "()", BYTES("\0\0\0\0\0\0\x04\xc0"), "float32[] -2.5"},
        {">f8", "True", "(1,)", BYTES("\xc0\x04\0\0\0\0\0\0"), "float32[1] -2.5"},
        {">f2", "False", "(1L, 1L)", BYTES("\xc1\0"), "float16[1, 1] -2.5"},
        {"<i8", "False", "(1,)", BYTES("\xfd\xff\xff\xff\xff\xff\xff\xff"), "int32[1] -3"},
        {">i2", "False", "(1,)", BYTES("\xff\xfd"), "int32[1] -3"},
        {"|u1", "False", "(1,)", BYTES("\xfd"), "int32[1] 253"},
        {"|b1", "False", "(2,)", BYTES("\1\0"), "float32[2] 1 0"},
        {"|i1", "True", "(2, 3)", BYTES("\1\4\2\5\3\6"), "int32[2, 3] 1 2 3 4 5 6"},
        {"|i1", "True", "(2, 2, 3)", BYTES("\1\7\4\12\2\10\5\13\3\11\6\14"),
         "int32[2, 2, 3] 1 2 3 4 5 6 7 8 9 10 11 12"},
        {"<f4", "True", "(0, 3)", BYTES(""), "float32[0, 3]"},
    };
    for (int i = 0; i < LT_COUNT(CASES); i++) {
        write_npy(1 + i % 3, header_of(CASES[i].type, CASES[i].order, CASES[i].shape),
                  CASES[i].data, CASES[i].bytes);
        cr_expect_str_eq(shown(load("a.npy")), CASES[i].want);
    }
}

Test(formats, refuses_npy_that_it_would_misread) {
    static const struct {
        const char *type, *shape, *data;
        size_t bytes;
        const char *words;
    } CASES[] = {
        {"<f4", "(3,)", BYTES("12345678"), "cut short"},
        {"<f4", "(1,)", BYTES("12345678"), "one array"},
        {"<f4", "(4611686018427387904, 4)", BYTES(""), "cut short"},
        {"<f4", "(-1,)", BYTES(""), "no shape"},
        {"<c8", "(1,)", BYTES("12345678"), "not numeric"},
        {"|O", "(1,)", BYTES("pickle"), "not numeric"},
        {"<f16", "(1,)", BYTES("1234567812345678"), "not numeric"},
        {"<i8", "(1,)", BYTES("\0\0\0\0\1\0\0\0"), "too large for int32"},
        {"<f8", "(1,)", BYTES("\0\0\0\0\0\0\0\x7f"), "too large for float32"},
    };
    for (int i = 0; i < LT_COUNT(CASES); i++) {
        write_npy(1, header_of(CASES[i].type, "False", CASES[i].shape), CASES[i].data,
                  CASES[i].bytes);
        expect_bad_operand("v=a.npy", CASES[i].words);
    }
    write_text("a.pt", "PK\3\4 and so on");
    expect_bad_operand("v=a.pt", "a.pt");
    expect_bad_operand("v=absent.npy", "absent.npy");
    expect_bad_operand("v.npy", "NAME=v.npy");
    expect_bad_operand("v=[[1], [2, 3]]", "equal lengths");
}

Test(formats, reads_operands_from_safetensors_and_json) {
    const char *header = "{\"w.10\":{\"dtype\":\"I64\",\"shape\":[1],\"data_offsets\":[0,8]},"
                         "\"w.9\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[8,9]},"
                         "\"it\":{\"dtype\":\"BF16\",\"shape\":[],\"data_offsets\":[9,11]}}";
    cli_buffer file = {0};
    cli_buffer_add(&file, &(uint64_t){strlen(header)}, 8);
    cli_buffer_add(&file, header, strlen(header));
    cli_buffer_add(&file, BYTES("\12\0\0\0\0\0\0\0\11\x20\xc0"));
    write_bytes("f.safetensors", file.data, file.bytes);
    cli_buffer_keep(&file);
    cr_expect_str_eq(shown(load("f.safetensors")), "bfloat16[] -2.5", "by the operand's name");
    cr_expect_str_eq(shown(load("f.safetensors:w.10")), "int32[1] 10");
    cr_expect_str_eq(shown(load("f.safetensors:w.{9-10}")), "int32[2, 1] 9 10");
    cr_expect_str_eq(shown(load("f.safetensors:w.{10,9}")), "int32[2, 1] 10 9");
    expect_bad_operand("v=f.safetensors:w.*", "write 'w.{9-10}'");
    expect_bad_operand("v=f.safetensors:w.{8-10}", "the numbers 9-10");
    expect_bad_operand("v=f.safetensors", "w.10, w.9, it");
    cli_arrays all = {0};
    cr_assert_eq(cli_operands_add("f.safetensors", &all, &(lt_error){0}), LT_OK);
    cr_expect(all.count == 3 && strcmp(all.items[0].name, "w_10") == 0);

    write_text("v.json", "\xef\xbb\xbf[[1, 2.5],\r\n [3, 4]]");
    cr_expect_str_eq(shown(load("v.json")), "float32[2, 2] 1 2.5 3 4");
    cr_expect_str_eq(shown(load("[1,-2]")), "int32[2] 1 -2");
    cr_expect_str_eq(shown(load("0.5")), "float32[] 0.5");
}

Test(formats, reads_operands_that_pytorch_and_numpy_saved) {
#define SAMPLES LT_SOURCE_DIR "/tests/engine/files/samples/"
    cr_expect_str_eq(shown(load(SAMPLES "deflated.npz:ids")), "int32[2] -3 70000");
    cr_expect_str_eq(shown(load(SAMPLES "state.pt:by_default.a.*")), "int32[1, 3] 0 1 2");
    expect_bad_operand("v=" SAMPLES "bare.pt:key", "one tensor with no key");
    cli_arrays all = {0};
    cr_assert_eq(cli_operands_add(SAMPLES "stored.npz", &all, &(lt_error){0}), LT_OK);
    cr_expect_str_eq(all.items[0].name, "W_enc");

    succeed("mkfifo pipe");
    pid_t writer = launch("cp v.npy pipe");
    cr_expect_str_eq(shown(load("pipe")), shown(load("v.npy")));
    await_exit(writer);
}

// The prompts with | between them, or the message of a failure.
static const char *prompts_in(const char *path, cli_prompt_options options) {
    lt_error err;
    cli_prompts *prompts;
    if (cli_prompts_open(path, &options, &prompts, &err) != LT_OK)
        return CLI_FORMAT("%s", err.message);
    const char *all = "";
    lt_code code;
    for (const cli_prompt *next;
         (code = cli_prompts_next(prompts, &next, &err)) == LT_OK && next;) {
        all = CLI_FORMAT("%s%s", all, next->text ? next->text : "");
        for (size_t i = 0; !next->text && i < next->id_count; i++)
            all = CLI_FORMAT("%s#%d", all, next->ids[i]);
        all = CLI_FORMAT("%s|", all);
    }
    cli_prompts_close(prompts);
    return code == LT_OK ? all : CLI_FORMAT("%s", err.message);
}

Test(formats, reads_the_same_prompts_however_they_were_saved) {
    static const char WANT[] = "Café, \"noir\"| two; 😀|";
    static const char *const FILES[][2] = {
        {"p.txt", "Café, \"noir\"\n two; 😀\n"},
        {"p.txt", "\n \nCafé, \"noir\"\n\n\n two; 😀"},
        {"p.csv", "id,text\n1,\"Café, \"\"noir\"\"\"\n2, two; 😀\n"},
        {"p.CSV", "Export\n\nId;\" TEXT \";x\n1;Café, \"noir\";\n;;\n2;\" two; 😀\";3;;\n"},
        {"p.csv", "sep=;\nPrompt\nCafé, \"noir\"\n two; 😀\n"},
        {"p.csv", "id, text\n1, \"Café, \"\"noir\"\"\"\n2,  two; 😀\n"},
        {"p.csv.gz", "Export,,\nid,text,x\n1,\"Café, \"\"noir\"\"\",\n2, two; 😀,\n"},
        {"p.tsv", "prompt\tn\nCafé, \"noir\"\t1\n two; 😀\n"},
        {"p.jsonl",
         "{\"text\": \"Caf\\u00e9, \\\"noir\\\"\"}\n\n{\"n\": 1, \"Text\": \" two; 😀\"}\n"},
        {"p.json", "[\n  \"Café, \\\"noir\\\"\",\n  {\n    \"prompt\": \" two; 😀\"\n  }\n]\n"},
    };
    static const char *const SAVINGS[] = {
        "cat",
        "sed 's/$/\\r/'",
        "tr '\\n' '\\r'",
        "{ printf '\\xef\\xbb\\xbf'; cat; }",
        "sed 's/$/\\r/' | iconv -f UTF-8 -t UTF-16",
        "{ printf '\\xfe\\xff'; iconv -f UTF-8 -t UTF-16BE; }",
        "iconv -f UTF-8 -t UTF-32",
        "gzip",
    };
    for (int i = 0; i < LT_COUNT(FILES); i++) {
        write_text("clean", FILES[i][1]);
        for (int s = 0; s < LT_COUNT(SAVINGS); s++) {
            succeed("cat clean | %s >%s", SAVINGS[s], FILES[i][0]);
            const char *got = prompts_in(FILES[i][0], (cli_prompt_options){0});
            cr_expect_str_eq(got, WANT, "file %d through %s gave %s", i, SAVINGS[s], got);
        }
    }
    write_text("p", "caf\xe9\n");
    cr_expect_str_eq(prompts_in("p", (cli_prompt_options){.encoding = "cp1252"}), "café|");
    succeed("echo café | iconv -f UTF-8 -t UTF-16LE >p");
    cr_expect_str_eq(prompts_in("p", (cli_prompt_options){.encoding = "utf-16le"}), "café|");
    succeed("echo Paris | iconv -f UTF-8 -t UTF-16LE >p");
    expect_text(prompts_in("p", (cli_prompt_options){0}), "--encoding utf-16le");
    write_text("p", "[1, 2]\n{\"input_ids\": [3]}\n");
    cr_expect_str_eq(prompts_in("p", (cli_prompt_options){.format = "jsonl"}), "#1#2|#3|");
    write_text("p", "a,q\r\n1,\"two\r\nlines\"\r\n");
    cr_expect_str_eq(prompts_in("p", (cli_prompt_options){"csv", "Q"}), "two\nlines|");
    write_text("p.csv", "id,text\n1,\"Dear Ann\nWell, yes\"\n");
    cr_expect_str_eq(prompts_in("p.csv", (cli_prompt_options){0}), "Dear Ann\nWell, yes|");
    write_text("p.jsonl", "{\"input_ids\": [0, 5, 6], \"attention_mask\": [0, 1, 1]}\n"
                          "{\"input_ids\": [7, -100], \"attention_mask\": [true, false]}\n");
    cr_expect_str_eq(prompts_in("p.jsonl", (cli_prompt_options){0}), "#5#6|#7|");
    write_text("p.jsonl", "{\"a\": NaN, \"text\": \"\\\"NaN\\\\\", \"b\": [-Infinity]}\n");
    cr_expect_str_eq(prompts_in("p.jsonl", (cli_prompt_options){0}), "\"NaN\\|");
}

Test(formats, keeps_characters_that_straddle_its_buffers) {
    const char *want = "";
    for (int i = 0; i < 40; i++)
        want = CLI_FORMAT("%s%s", want, "é😀x");
    succeed("for i in $(seq 200); do printf '%%s\\r\\n' '%s'; done >a.txt", want);
    succeed("iconv -f UTF-8 -t UTF-16 a.txt >b.txt");
    for (const char *path = "a.txt"; path; path = *path == 'a' ? "b.txt" : NULL) {
        const char *all = prompts_in(path, (cli_prompt_options){0});
        cr_assert_eq(strlen(all), 200 * (strlen(want) + 1), "%.200s", all);
        for (; *all; all += strlen(want) + 1)
            cr_assert(strncmp(all, want, strlen(want)) == 0);
    }
}

Test(formats, names_the_line_and_the_cause) {
    static const char *const CASES[][3] = {
        {"p.txt", "one\ntwo\ncaf\xe9\n", "p.txt line 3: the byte 0xe9 is not valid UTF-8"},
        {"p.txt", "{\"text\": \"a\"}\n", "--format jsonl"},
        {"p.txt", "one\n\xf6\x96\x9b\x90\n", "p.txt line 2: the byte 0xf6"},
        {"p.txt", "one\n\xef\xbb\xbftwo\n", "p.txt line 2: there is a byte-order mark"},
        {"p.txt", "\x1f\x8b\x08", "gzip data is damaged or cut short"},
        {"p.arrow", "\xff\xff\xff\xff\x10\x01", "is an Arrow file"},
        {"p.csv", "id,question,kind\n1,a,image\n2,b,text\n3,c,text\n", "line 1 above it"},
        {"p.csv", "question\ntext\nwhy\n", "line 2 would be the header"},
        {"p.tsv", "```\ntext\tn\na\t1\n```\n", "line 1: the table is in a Markdown fence"},
        {"p.jsonl", "[1, NaN]\n", "line 1: the prompt is neither"},
        {"p.csv", "id:text\n1:a\n", "separate fields with"},
        {"p.tsv", "text\tn\n\"a\t1\nb\t2\nc\"\t3\n",
         "line 2: a quote opens here and closes on line 4"},
        {"p.tsv", "text\n\"a\nb\"\n", "looks like a row"},
        {"p.csv", "id,text\n1,\"a\n\n2,b\"\n", "looks like a row"},
        {"p.jsonl", "{\"input_ids\": [1, 2], \"attention_mask\": [1]}\n", "attention_mask must"},
        {"p.csv", "id,question\n1,a\n", "no column 'text' in its header, 'id,question'"},
        {"p.csv", "text,Text\na,b\n", "line 1: two columns"},
        {"p.csv", "id,text\n1,a\n2,b, c\n", "line 3: there are more fields"},
        {"p.csv", "id,text\n1,\"a\n2,b\n", "line 2: a quote is never closed"},
        {"p.csv", "id,text\n1,\"a\" b\n", "line 2: text follows a closing quote"},
        {"p.csv", "id,text\n1,\"a\nb\"\n2,\n", "line 4: the prompt is empty"},
        {"p.jsonl", "\"a\"\n\n{\"text\": \"b\"\n", "line 3: this is not JSON"},
        {"p.jsonl", "{\"question\": \"a\"}\n", "line 1: there is no key 'text'"},
        {"p.jsonl", "{\"text\": null}\n", "line 1: the prompt is neither"},
        {"p.json", "[\"a\", \"b\"", "this is not JSON"},
    };
    for (int i = 0; i < LT_COUNT(CASES); i++) {
        write_text(CASES[i][0], CASES[i][1]);
        expect_text(prompts_in(CASES[i][0], (cli_prompt_options){0}), CASES[i][2]);
    }
    succeed("seq 100000 | gzip >all.gz; head -c 20000 all.gz >cut.gz; echo '\"a\"' >p.jsonl");
    expect_failure(2, "cut short", "layertap tokens --prompts cut.gz");
    expect_text(prompts_in("p.jsonl", (cli_prompt_options){.column = "q"}), "--column");
}

Test(formats, parses_edits_and_captures) {
    static const char *const CAPTURES[][2] = {
        {"layers.*.layer_output[-1:]", "|layers.*.layer_output[-1:]|"},
        {"layers[2:5].mlp.output", "|layers[2:5].mlp.output|"},
        {"layers.-1.layer_output", "|layers.-1.layer_output|"},
        {"logits[-1, \"]->:\"]", "|logits[-1, \"]->:\"]|"},
        {"top: logits[-1]->topk(x, 3)", "top|logits[-1]|topk(x, 3)"},
        {"d:logits[-1, 3] - logits[-1, 4]", "d||logits[-1, 3] - logits[-1, 4]"},
        {"a*b", "||a*b"},
        {"sum(logits >= 0, dim=-1)", "||sum(logits >= 0, dim=-1)"},
        {"logits -> c = x; c + 1", "|logits|c = x; c + 1"},
        {"logits -> @f.py", "|logits|def f(x):\n    return x\n"},
    };
    write_text("f.py", "def f(x):\r\n    return x\r\n");
    cli_tap tap;
    lt_error err;
    for (int i = 0; i < LT_COUNT(CAPTURES); i++) {
        cr_assert_eq(cli_parse_capture(CAPTURES[i][0], &tap, &err), LT_OK, "%s", err.message);
        cr_expect_str_eq(CLI_FORMAT("%s|%s|%s", tap.name, tap.path, tap.expr), CAPTURES[i][1]);
    }
    cr_assert_eq(cli_parse_edit("n: logits[:, \"=\"]=where(x == 0, 1, x)", &tap, &err), LT_OK);
    cr_expect_str_eq(CLI_FORMAT("%s|%s|%s", tap.name, tap.path, tap.expr),
                     "n|logits[:, \"=\"]|where(x == 0, 1, x)");
}

Test(formats, escapes_what_a_terminal_would_obey) {
    const char *text = "a \033[2J\r\n\xc2\x9b\xe2\x80\xa8\xff\"é";
    cr_expect_str_eq(cli_escaped(text, CLI_AS_PROSE), "a \\x1b[2J\\x0d\n\\u009b\\u2028\\xff\"é");
    cr_expect_str_eq(cli_escaped(text, CLI_AS_QUOTED),
                     "\"a \\x1b[2J\\x0d\\n\\u009b\\u2028\\xff\\\"é\"");
    cli_terminal_setup("never");
    cr_expect_str_eq(cli_fitted("日本語", 4, false), "日… ");
}
