"""The CPU back end: explicit vector LLVM IR, compiled by llvmlite and run on torch's thread pool."""
