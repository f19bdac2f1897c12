"""Other machines, which run kernels through a small static program and need no Python, TVM or root."""
