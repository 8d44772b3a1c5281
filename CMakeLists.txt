cmake_minimum_required(VERSION 3.20)
project(layerkit LANGUAGES NONE)

# Without a compiler the package still installs, and runs on plain JAX.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "No GCC or Clang was found: layerkit is built without its native kernels.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno)
# Joining two stores of indices into one makes the next read of them wait for all earlier stores.
add_compile_options(-fno-tree-slp-vectorize)
include_directories(csrc)

find_package(Threads REQUIRED)

option(LAYERKIT_REPLAY "Build tests/replay, which needs no XLA, in place of the libraries" OFF)
if(LAYERKIT_REPLAY)
  add_library(entry OBJECT tests/replay/replay.cc)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0], end='')"
    OUTPUT_VARIABLE JAXLIB_DIR COMMAND_ERROR_IS_FATAL ANY)
  # XLA's headers are slow to compile and need no vector instructions, so they are compiled once.
  add_library(entry OBJECT csrc/handlers.cc)
  target_include_directories(entry SYSTEM PRIVATE ${JAXLIB_DIR}/include)
endif()

file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/*/*.cc csrc/*/*/*.cc)
# Each folder is compiled as one file, since reading the headers takes longer than most sources do.
foreach(source ${KERNEL_SOURCES})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()

# One library for each instruction set, so that the linker cannot share an inline function
# between them.
function(add_kernels instruction_set)
  set(target kernels_${instruction_set})
  if(LAYERKIT_REPLAY)
    add_executable(${target} ${KERNEL_SOURCES})
  else()
    add_library(${target} SHARED ${KERNEL_SOURCES})
    set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX ".so")
    install(TARGETS ${target} LIBRARY DESTINATION layerkit/_kernels)
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_options(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE entry Threads::Threads)
endfunction()

add_kernels(baseline)
# layerkit/_core/native.py checks the CPU for each of these flags.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512vl -mavx512dq -mavx512bw)
endif()
if(LAYERKIT_REPLAY)
  # AVX-512's vector width and tiles, on any CPU.
  add_kernels(wide -DLAYERKIT_EMULATE_AVX512)
endif()
