# Triton's interpreter mode is per process, so `test_without_a_gpu.py` runs these paths in
# subprocesses.
collect_ignore = ["checks", "compile_ahead.py"]
