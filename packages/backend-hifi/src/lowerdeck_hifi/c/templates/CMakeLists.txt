# Builds the library `@name@`. Add this folder with add_subdirectory, or build it alone, from a
# build folder outside it, to get the self-test too.
cmake_minimum_required(VERSION 3.13)
project(@name@ C)

option(LOWERDECK_USE_NNLIB "Call Cadence's nnlib, and not the portable stand-ins" OFF)
set(NNLIB_INCLUDE_DIRS "" CACHE STRING "The folders of xa_nnlib_api.h and xa_type_def.h")
set(NNLIB_LIBRARY "" CACHE STRING "Your build of nnlib: a file or a CMake target")

add_library(@name@ STATIC @name@.c @name@_self_test.c)
target_compile_features(@name@ PUBLIC c_std_99)
target_include_directories(@name@ PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(@name@ PUBLIC m)

# GCC vectorizes a choice between floats only if it may assume that none traps.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    target_compile_options(@name@ PRIVATE -fno-trapping-math)
endif()

if(LOWERDECK_USE_NNLIB)
    if(NOT NNLIB_LIBRARY)
        message(FATAL_ERROR "LOWERDECK_USE_NNLIB needs NNLIB_LIBRARY and NNLIB_INCLUDE_DIRS.")
    endif()
    target_compile_definitions(@name@ PRIVATE LOWERDECK_USE_NNLIB)
    target_include_directories(@name@ PRIVATE ${NNLIB_INCLUDE_DIRS})
    target_link_libraries(@name@ PUBLIC ${NNLIB_LIBRARY})
endif()

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(@name@_self_test @name@_self_test.c)
    target_compile_definitions(@name@_self_test PRIVATE LOWERDECK_SELF_TEST_MAIN)
    target_link_libraries(@name@_self_test PRIVATE @name@)
    enable_testing()
    add_test(NAME @name@_self_test COMMAND @name@_self_test)
endif()
