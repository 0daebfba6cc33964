
# GCC vectorizes a choice between floats only if it may assume that no float operation traps.
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${PROJECT_NAME} PRIVATE -fno-trapping-math)
endif()

option(LOWERDECK_USE_NNLIB "Call Cadence's nnlib, and not the portable stand-ins" OFF)
set(NNLIB_INCLUDE_DIRS "" CACHE STRING "The folders of xa_nnlib_api.h and xa_type_def.h")
set(NNLIB_LIBRARY "" CACHE STRING "Your build of nnlib: a file or a CMake target")

if(LOWERDECK_USE_NNLIB)
    if(NOT NNLIB_LIBRARY)
        message(FATAL_ERROR "LOWERDECK_USE_NNLIB needs NNLIB_LIBRARY and NNLIB_INCLUDE_DIRS.")
    endif()
    target_compile_definitions(${PROJECT_NAME} PRIVATE LOWERDECK_USE_NNLIB)
    target_include_directories(${PROJECT_NAME} PRIVATE ${NNLIB_INCLUDE_DIRS})
    target_link_libraries(${PROJECT_NAME} PUBLIC ${NNLIB_LIBRARY})
endif()
