enable_language(CXX)
find_package(GTest REQUIRED)
add_executable(onnxruntime_test_all ${sources}/test/answer_test.cc ${sources}/answer.c)
target_include_directories(onnxruntime_test_all PRIVATE ${sources})
target_link_libraries(onnxruntime_test_all PRIVATE GTest::gtest_main)
# Like ONNX Runtime, it copies the test data only when it links.
add_custom_command(
  TARGET onnxruntime_test_all PRE_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${sources}/test/testdata testdata
  VERBATIM)
add_test(NAME onnxruntime_test_all COMMAND onnxruntime_test_all)
# Like onnx_test_runner, it is no GoogleTest program.
add_test(NAME has_data COMMAND cat ${CMAKE_BINARY_DIR}/testdata/answer.txt)
