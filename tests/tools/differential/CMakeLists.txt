# A quick round of random requests. It calls the server from outside, so the plain build's is enough.
if(NOT LAYERTAP_SANITIZE AND NOT LAYERTAP_EMULATE_CUDA)
  set(families gemma4_text gemma4_mixture gpt_oss phi granite qwen2_moe ministral3 glm4_moe llama gpt2
               deepseek_v3 qwen3_5)
  add_test(NAME differential COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${CMAKE_BINARY_DIR} 1 144
                                     --group 12 --family ${families})
endif()
