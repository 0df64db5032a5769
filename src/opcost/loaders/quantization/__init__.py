"""Sizing weights as a quantised checkpoint stores them, from its config and with no quantisation library.

The format comes from ``--weight-bits``, from the config's ``quantization_config``, or from an
hf_quant_config.json, quantize_config.json or quant_config.json beside the config. ``--weight-bits`` stores a
16-bit scale for each row at 8 bits, or for each 128 weights at 4. libraries.py has the other formats. Unless
the settings say otherwise, the output head and the embeddings keep their dtype.
"""
