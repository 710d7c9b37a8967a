"""One module a framework. Backends carry batches; they never choose examples or their order."""
