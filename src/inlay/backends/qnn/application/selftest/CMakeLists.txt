cmake_minimum_required(VERSION 3.16)
project(selftest CXX)

set(ONNXRUNTIME_ROOT "" CACHE PATH "ONNX Runtime 1.24 or later: a release archive, or an unpacked NuGet package or AAR")
find_path(ONNXRUNTIME_INCLUDE onnxruntime_cxx_api.h REQUIRED NO_CMAKE_FIND_ROOT_PATH HINTS ${ONNXRUNTIME_ROOT}
  PATH_SUFFIXES include include/onnxruntime include/onnxruntime/core/session build/native/include headers)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED NO_CMAKE_FIND_ROOT_PATH HINTS ${ONNXRUNTIME_ROOT}
  PATH_SUFFIXES lib runtimes/win-arm64/native jni/${ANDROID_ABI})

add_executable(selftest selftest.cpp)
target_compile_features(selftest PRIVATE cxx_std_17)
target_include_directories(selftest SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE})
target_link_libraries(selftest PRIVATE ${ONNXRUNTIME_LIBRARY})

if(MINGW)
  target_link_options(selftest PRIVATE -municode)
endif()
if(WIN32)
  # Windows has an onnxruntime.dll of its own, which is too old, and yields only to one beside the program.
  get_filename_component(folder ${ONNXRUNTIME_LIBRARY} DIRECTORY)
  add_custom_command(TARGET selftest POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy_if_different ${folder}/onnxruntime.dll $<TARGET_FILE_DIR:selftest>)
endif()
