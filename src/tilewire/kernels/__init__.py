"""The operations' kernels.

Profilers show their names, and `tilewire overlap` sorts by them: `tilewire_gemm` and `tilewire_local_*`
compute, `tilewire_fused_*` do both, and every other `tilewire_*` communicates.
"""
