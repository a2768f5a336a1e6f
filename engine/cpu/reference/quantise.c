#include "cpu/reference/reference.h"

#include "base/encoded.h"

LT_REFERENCE_KERNEL(QUANTISE) {
    const lt_tensor *source = &call->inputs[0], *out = &call->outputs[0];
    const lt_encoding row = {((const lt_quantise_attributes *)call->attributes)->format,
                             LT_SCALES_IN_ROWS, 1, source->shape[1]};
    for (int64_t at = 0; at < source->shape[0]; at++) {
        const float *values = lt_reference_row(source, at);
        lt_encode_tensor(&row, values, (uint8_t *)lt_data(out) + at * out->strides[0]);
        for (int64_t i = 0; i < source->shape[1]; i++)
            if (lt_traits_of(row.format).element == LT_E2M1 && !lt_is_finite(values[i]))
                lt_reference_fault(call, LT_FAULT_NOT_FINITE);
    }
    return LT_OK;
}
