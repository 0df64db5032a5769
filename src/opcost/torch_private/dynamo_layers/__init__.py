"""Tracing only the first few of a loop's like layers, and replaying those for the rest.

Dynamo would spend most of a first start on interpreting one layer's code again and again. That trace depends
on the layer's arguments, on what its guards pin, and on what the frame has written so far. So a later layer
that is alike in those can have a copy of its nodes and guards, with its own weights.

One thing may differ: a setting, such as the layer's index, that it only hands to a method of an argument,
such as a cache. Dynamo traces those methods for each layer.
"""
