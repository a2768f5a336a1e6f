// The text models of Qwen2.5-VL and Qwen3-VL, which are published only inside those. Their rotary
// gives each token three positions. In plain text all three are equal, and it is the usual one.
#ifndef LT_MODEL_FAMILIES_QWEN_VL_H
#define LT_MODEL_FAMILIES_QWEN_VL_H

#include "model/families/family.h"

extern const lt_family lt_qwen2_5_vl_text, lt_qwen3_vl_text;

#endif
