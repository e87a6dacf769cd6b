# `cpack` in the build folder makes one .deb of all that is installed.

set(CPACK_GENERATOR DEB)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Lockstep authors" CACHE STRING "The maintainer of the .deb")
set(CPACK_PACKAGE_DESCRIPTION
    "Arrays, autograd, modules and optimizers for C++20, with gradients averaged
over MPI, shared memory or NCCL. This package holds the library, its headers
and the lockstep command.")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
# The libraries that we link are found by dpkg-shlibdeps. It cannot see that we start mpirun.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "g++, cmake, pkgconf")
# A package that is built on this one then depends on this very version.
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)

# The source tarball would take in the build folders.
set(CPACK_SOURCE_GENERATOR TGZ)
set(CPACK_SOURCE_IGNORE_FILES /build/ /\\.git)

include(CPack)
