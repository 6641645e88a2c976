# The package that find_package(fusemm) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fusemm)

install(TARGETS fusemm EXPORT fusemm INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/fusemm TYPE INCLUDE)
install(EXPORT fusemm NAMESPACE fusemm:: FILE fusemm-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(fusemm-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/fusemm-config.cmake ${PROJECT_BINARY_DIR}/fusemm-config-version.cmake DESTINATION ${package_folder})
