// From a config to the family that it names, and a checked architecture.
#ifndef LT_MODEL_FAMILIES_DESCRIBE_H
#define LT_MODEL_FAMILIES_DESCRIBE_H

#include "model/description.h"

// `generation` is generation_config.json, or NULL. Messages start with the option at fault.
lt_code lt_description_read(const json_t *config, const json_t *generation,
                            lt_description *description, lt_error *err);

#endif
