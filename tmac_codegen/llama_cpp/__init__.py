"""A plug-in that puts our kernels into an unmodified llama.cpp, with `tmac run` and `tmac compare`."""
