"""The `torch.compile` back end, which compiles the graphs that Dynamo captures. `accelerate` uses it too."""
