// Loads a checkpoint onto a back end.
//
//     lt_model *model;
//     LT_TRY(lt_model_open(folder, &(lt_model_options){0}, backend, &model, err));
//
// Open and close a model on the thread that is using the back end, which must outlive it.
#ifndef LT_MODEL_LOAD_OPEN_H
#define LT_MODEL_LOAD_OPEN_H

#include "model/load/weights.h"

// The type that most of a checkpoint's matrices are stored in, without loading them.
lt_code lt_checkpoint_dtype(const char *folder, lt_dtype *dtype, lt_error *err);

lt_code lt_model_open(const char *folder, const lt_model_options *options, lt_backend *backend,
                      lt_model **model, lt_error *err);
void lt_model_close(lt_model *model);

#endif
