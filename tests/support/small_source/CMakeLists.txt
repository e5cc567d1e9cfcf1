cmake_minimum_required(VERSION 3.18)
project(Small C CXX)

# As in PyTorch: any ccache becomes the launcher, unless there is one already.
find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM)
  set(CMAKE_C_COMPILER_LAUNCHER "${CCACHE_PROGRAM}" CACHE STRING "")
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}" CACHE STRING "")
endif()

# As in PyTorch: a generated header names the compiler, which under --rpath is new in every run.
file(CONFIGURE OUTPUT generated/macros.h CONTENT "#define COMPILER \"@CMAKE_CXX_COMPILER@\"\n")
file(GLOB sources src/*.c src/*.cpp)
add_library(small SHARED ${sources})
target_include_directories(small PRIVATE first second ${CMAKE_BINARY_DIR}/generated)
target_compile_options(small PRIVATE -march=native)
target_link_options(small PRIVATE -Wl,--no-undefined)
add_executable(never_built EXCLUDE_FROM_ALL src/light_0.cpp)
include(more.cmake OPTIONAL)
install(TARGETS small DESTINATION lib)
