# Builds the library `@name@`. Add this folder to your project with add_subdirectory.
# Built alone, from a build folder outside it, this also builds the self-test as a program.
cmake_minimum_required(VERSION 3.13)
project(@name@ C)

add_library(@name@ STATIC @name@.c @name@_self_test.c)
target_compile_features(@name@ PUBLIC c_std_99)
target_include_directories(@name@ PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(@name@ PUBLIC m)
set(CAN_LINK_PROGRAMS ON)
@library@
if(CAN_LINK_PROGRAMS AND CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(@name@_self_test @name@_self_test.c)
    target_compile_definitions(@name@_self_test PRIVATE LOWERDECK_SELF_TEST_MAIN)
    target_link_libraries(@name@_self_test PRIVATE @name@)
    enable_testing()
    add_test(NAME @name@_self_test COMMAND @name@_self_test)
endif()
