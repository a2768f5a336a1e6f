# The Python client's suites. They call the server from outside, so the plain build's is enough.
if(NOT LAYERTAP_SANITIZE AND NOT LAYERTAP_EMULATE_CUDA)
  set(run ${PROJECT_SOURCE_DIR}/tests/client/python/run.sh ${CMAKE_BINARY_DIR})
  set(results ${CMAKE_BINARY_DIR}/results)
  add_test(NAME python COMMAND ${run} -m "not gpt2" --tap=${results}/python.tap)
  add_test(NAME cookbook COMMAND ${run} -m gpt2 --tap=${results}/cookbook.tap)
endif()
