"""The CPU back end emits vector LLVM IR, compiles it with llvmlite and runs it on torch's thread pool."""
