# Like ONNX Runtime, it copies the Python sources into the package after linking the extension.
cmake_minimum_required(VERSION 3.20)
project(standin C)
enable_testing()

get_filename_component(sources ../onnxruntime ABSOLUTE)
file(GLOB python_sources CONFIGURE_DEPENDS ${sources}/*.py)
add_executable(extension ${sources}/main.c ${sources}/answer.c)
set_target_properties(extension PROPERTIES OUTPUT_NAME onnxruntime_pybind11_state SUFFIX .so)
target_include_directories(extension PRIVATE ${sources})
add_custom_command(
  TARGET extension POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E make_directory onnxruntime
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:extension> ${python_sources} onnxruntime
  VERBATIM)

if(onnxruntime_BUILD_UNIT_TESTS)
  include(onnxruntime_unittests.cmake)
endif()
