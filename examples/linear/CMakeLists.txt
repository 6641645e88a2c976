cmake_minimum_required(VERSION 3.25)
project(linear LANGUAGES CXX)

find_package(fusemm REQUIRED)
add_executable(linear main.cpp)
target_link_libraries(linear PRIVATE fusemm::fusemm)
