"""What the commands and the tests run: the catalogue of kernel variants, and the cases and workloads made from it."""
