"""Times our kernels beside the memory read limit and, on request, beside peers."""
