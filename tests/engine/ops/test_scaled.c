// Scaled operands: values worked out by hand, and what is refused. engine/check has their kernels.
#include "harness.h"
#include "ops/scaled.h"

#include <math.h>

RIG_SUITE(scaled);

// The rows 0.5 1 -6 and 3 -0 1.5, scaled by 2 and by a quarter.
static lt_scaled_operand mxfp4(void) {
    static const uint8_t codes[] = {0x21, 0x0f, 0x85, 0x03}, scales[] = {128, 125};
    return (lt_scaled_operand){
        LT_E2M1, 2, 3, codes, sizeof codes, LT_SCALE_E8M0, 1, 32, .scales = scales, sizeof scales};
}

Test(scaled, an_operand_is_its_codes_times_its_scales_on_either_side) {
    lt_scaled_operand operand = mxfp4();
    const lt_tensor w = lt_upload_scaled(ctx, &operand);
    EXPECT_VALUES(w, 1, 2, -12, 0.75F, 0, 0.375F);
    EXPECT_VALUES(lt_matmul(ctx, FLOATS(1, 10, 100), lt_transpose(w, 0, 1)), -1179, 38.25F);
    EXPECT_VALUES(lt_matmul(ctx, w, lt_transpose(w, 0, 1)), 149, -3.75F, -3.75F, 0.703125F);

    const uint8_t swizzled[512] = {[0] = 128, [16] = 125};
    operand.swizzled = true;
    operand.scales = swizzled;
    operand.scale_bytes = sizeof swizzled;
    EXPECT_VALUES(lt_upload_scaled(ctx, &operand), 1, 2, -12, 0.75F, 0, 0.375F);
}

#define EXPECT_REFUSED_AFTER(change, words)               \
    do {                                                  \
        lt_scaled_operand o = mxfp4();                    \
        change;                                           \
        EXPECT_REFUSED(lt_upload_scaled(ctx, &o), words); \
    } while (0)

Test(scaled, refusals) {
    EXPECT_REFUSED_AFTER(o.block_columns = 16, "a block of 1 by 16");
    EXPECT_REFUSED_AFTER(o.scale = LT_SCALE_F32, "no format has these types");
    EXPECT_REFUSED_AFTER((o.scale = LT_SCALE_E4M3, o.block_columns = 16), "outer scale");
    EXPECT_REFUSED_AFTER(o.code_bytes = 3, "2 by 3 in mxfp4 has 4 bytes of codes, not 3");
    EXPECT_REFUSED_AFTER(o.scale_bytes = 1, "2 bytes of plain scales, not 1");
    EXPECT_REFUSED_AFTER(o.swizzled = true, "512 bytes of swizzled scales");
    EXPECT_REFUSED_AFTER(o.rows = -2, "not -2 by 3");
    EXPECT_REFUSED_AFTER(o.scales = "\x7f\xff", "not a number");
    EXPECT_REFUSED_AFTER(o.scales = "\x7f\xe3", "2^100 or more");
    EXPECT_REFUSED_AFTER((o.element = LT_E4M3, o.columns = 2, o.codes = "abc\xff"), "not finite");
}
