cmake_minimum_required(VERSION 3.18)
project(gapless LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(GAPLESS_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*/*.cpp)
nanobind_add_module(_native NOMINSIZE ${sources})
target_include_directories(_native PRIVATE native src)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(GAPLESS_SANITIZE)
  target_compile_options(_native PRIVATE -fsanitize=${GAPLESS_SANITIZE} -fno-omit-frame-pointer -g)
  target_link_options(_native PRIVATE -fsanitize=${GAPLESS_SANITIZE})
endif()

install(TARGETS _native LIBRARY DESTINATION gapless)
