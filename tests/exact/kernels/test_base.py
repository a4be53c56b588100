from klr_rl.exact.kernels.base import kernel


def test_kernel_compiles_without_a_cache_directory():
    # numba finds no cache directory for a function that has no source file.
    assert kernel(eval("lambda x: x + 1"))(2) == 3
