"""From workloads to a bundle: choose the kernels, link them with the C driver, check them, write the folder."""
