// The scaled types, through the library and the command.
#include "harness.h"

#include <math.h>

TestSuite(scaled, .init = enter_with_server, .fini = leave_scratch);

static const float *floats_of(cli_array array) {
    float *floats = CLI_MAKE(float, cli_array_count(&array));
    cli_array_floats(&array, 0, cli_array_count(&array), floats);
    return floats;
}

// What the library's own quantising makes of float32 rows.
static cli_array rounded(cli_array wide, layertap_dtype dtype) {
    cli_array narrow = wide;
    narrow.dtype = dtype;
    narrow.data = CLI_MAKE(char, cli_array_bytes(&narrow));
    cr_assert_eq(layertap_quantize(dtype, LAYERTAP_SCALES_IN_ROWS, wide.rank, wide.shape, wide.data,
                                   (void *)narrow.data),
                 LAYERTAP_OK);
    return narrow;
}

static void expect_same(const float *got, cli_array want) {
    cr_expect(memcmp(got, floats_of(want), (size_t)cli_array_count(&want) * sizeof *got) == 0);
}

Test(scaled, a_capture_is_printed_and_written) {
    succeed("layertap trace \"$TEXT\" -c logits -o wide.npy");
    const cli_array wide = load("wide.npy");
    for (layertap_dtype dtype = LAYERTAP_MXFP8; dtype <= LAYERTAP_FP8_BLOCK; dtype++) {
        const cli_array want = rounded(wide, dtype);
        const char *trace =
            CLI_FORMAT("layertap trace \"$TEXT\" -c logits --dtype %s", layertap_dtype_name(dtype));
        json_t *printed = parse(succeed("%s --json", trace));
        expect_same(numbers(at(printed, "runs.0.values.0.data"), cli_array_count(&want)), want);
        succeed("%s -o a.npy && %s -o a.safetensors", trace, trace);
        expect_same(load("a.npy").data, want);
        const cli_array stored = load("a.safetensors");
        cr_expect_eq(stored.dtype, dtype);
        expect_same(floats_of(stored), want);

        const float *back = floats_of(want), *exact = wide.data;
        double error = 0, size = 0;
        for (int64_t i = 0; i < cli_array_count(&want); i++)
            error += pow(back[i] - exact[i], 2), size += pow(exact[i], 2);
        cr_expect(error > 0 && sqrt(error / size) < 0.15);
    }
    json_t *plan =
        parse(succeed("layertap trace \"$TEXT\" -c logits --dtype nvfp4 --dry-run --json"));
    cr_expect_eq(json_integer_value(at(plan, "bytes")), 11 * (166 + 21 + 4));
    expect_failure(2, "a reduced result cannot travel as mxfp8",
                   "layertap trace a -c logits --reduce sum --dtype mxfp8");
}

Test(scaled, an_operand_is_quantised_or_taken_as_stored) {
    succeed("layertap trace a --operand v:mxfp4=v.npy -c 'it: -> v' -o quantised.npy");
    expect_same(load("quantised.npy").data, rounded(load("v.npy"), LAYERTAP_MXFP4));
    succeed("layertap trace \"$TEXT\" -c logits --dtype nvfp4 -o a.safetensors && "
            "layertap trace a --operand w=a.safetensors -c 'it: -> w' -o back.npy");
    expect_same(load("back.npy").data, load("a.safetensors"));

    // The codes of 1 and -6, and the scale 2.
    write_text("r.json", "{\"runs\": [{\"text\": \"a\", \"captures\": [{\"expr\": \"w\"}]}], "
                         "\"operands\": {\"w\": {\"dtype\": \"DTYPE_MXFP4\", \"shape\": [2], "
                         "\"scaleLayout\": \"SCALE_LAYOUT_PLAIN\", \"data\": \"8oA=\"}}}");
    json_t *printed = parse(succeed("layertap trace --request r.json --json"));
    cr_expect_arr_eq(numbers(at(printed, "runs.0.values.0.data"), 2), ((float[]){2, -12}), 8);

    expect_failure(2, "is one of mxfp8|", "layertap trace a --operand v:fp8=v.npy -c logits");
    succeed("layertap trace a -c 'it: logits -> x - inf' -o inf.npy");
    expect_failure(2, "element 0 is -inf, which nvfp4 cannot hold",
                   "layertap trace a --operand v:nvfp4=inf.npy -c logits");
    succeed("sed -i 's/nvfp4 331/nvfp4 339/' a.safetensors");
    expect_failure(2, "is not the 'nvfp4 339' that its metadata says",
                   "layertap trace a --operand w=a.safetensors -c logits");
}

Test(scaled, a_harvest_is_the_same_however_it_is_cut) {
#define HARVEST "layertap harvest p.txt -c logits --shard-size 4K --dtype "
    succeed("seq 1000 1009 >p.txt; " HARVEST "nvfp4 -o parts --batch 3");
    succeed("seq 1000 1029 >p.txt; rm parts/shard-00001*; rm -f parts/shard-0000[2-9]*");
    succeed(HARVEST "nvfp4 -o parts --batch 1 && " HARVEST "nvfp4 -o whole && diff -r parts whole");
    expect_failure(2, "another request", HARVEST "mxfp4 -o whole");
    succeed("layertap trace 1000 -c logits -o wide.npy");
    expect_same(floats_of(load("whole/shard-00000.safetensors:logits")),
                rounded(load("wide.npy"), LAYERTAP_NVFP4));
}

Test(scaled, the_library_sizes_and_reads_tensors) {
    const int64_t shape[] = {2, 3};
    cr_expect_eq(layertap_tensor_bytes(LAYERTAP_FLOAT16, 0, 2, shape), 12);
    cr_expect_eq(layertap_tensor_bytes(LAYERTAP_MXFP4, LAYERTAP_SCALES_SWIZZLED, 2, shape), 516);
    cr_expect_eq(layertap_tensor_bytes(LAYERTAP_FP8_ROW, LAYERTAP_SCALES_SWIZZLED, 2, shape), -1);
    cr_expect_eq(layertap_quantize(LAYERTAP_MXFP8, 0, 2, shape, NULL, NULL),
                 LAYERTAP_INVALID_ARGUMENT);
    expect_text(layertap_error_message(), "has no scale layout");

    // Its second row has not all come.
    const layertap_value part = {
        .dtype = LAYERTAP_MXFP4, .rank = 2, .shape = shape, .data = "\xf2\x01\x80\x11", .bytes = 4};
    float got[5];
    layertap_value_floats(&part, 1, 5, got);
    cr_expect(got[0] == -12 && got[1] == 1 && isnan(got[2]) && isnan(got[4]));
    cr_expect(layertap_value_at(&part, 0) == 2 && isnan(layertap_value_at(&part, 3)));
}
