"""The cases and checks that the tests of the kernels share."""
