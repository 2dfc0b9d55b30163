"""Emits LLVM IR: one function for each kernel spec, and the runtime that calls them."""
