cmake_minimum_required(VERSION 3.18)
project(warpsmith LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The core is compiled as four units. That parses the standard library four times and not for each source, and lets the parts
# inline each other. Each source also compiles alone, which -DCMAKE_UNITY_BUILD=OFF checks.
option(CMAKE_UNITY_BUILD "Compile the sources in a few large units" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
file(GLOB sources CONFIGURE_DEPENDS warpsmith/emulator/core/*.cpp)
file(GLOB tables warpsmith/emulator/core/alu*.cpp)
file(GLOB timing warpsmith/emulator/core/timing*.cpp warpsmith/emulator/core/recording.cpp)
file(GLOB bindings warpsmith/emulator/core/bindings*.cpp)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP parts)
set_source_files_properties(${tables} PROPERTIES UNITY_GROUP tables)
set_source_files_properties(${timing} PROPERTIES UNITY_GROUP timing)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)

option(WARPSMITH_SANITIZE "Build with ASan, UBSan and the standard library's assertions" OFF)
if(WARPSMITH_SANITIZE)
  nanobind_add_module(_core NOMINSIZE ${sources})
  target_compile_options(_core PRIVATE -O1 -g1 -fsanitize=address,undefined,float-cast-overflow
                         -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  target_link_options(_core PRIVATE -fsanitize=address,undefined)
else()
  nanobind_add_module(_core NOMINSIZE ${sources})
endif()
find_package(Threads REQUIRED)
target_link_libraries(_core PRIVATE Threads::Threads)
set_target_properties(_core PROPERTIES UNITY_BUILD_MODE GROUP)
# A contracted multiply-add would round once where the PTX rounds twice.
target_compile_options(_core PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(_core PRIVATE -march=x86-64-v3)
endif()
install(TARGETS _core LIBRARY DESTINATION warpsmith/emulator)
