"""What accelerators would run, read from programs exported without the hardware.

There a float32 product is computed in TF32 or bfloat16 unless it asks for the highest precision,
which no numerical test on a CPU can notice.
"""

import re

from jax import export

PRODUCT = r"stablehlo\.(?:dot_general|dot|convolution)\b.*"
HOST_CALL = r"custom_call @\w*callback|stablehlo\.(?:send|recv|outfeed)"


def find_violations(module):
    """The products at reduced precision, and the calls to the host, in a module's text."""
    products = re.findall(PRODUCT, module)
    rounded = [product for product in products if "precision = [HIGHEST, HIGHEST]" not in product]
    return rounded + re.findall(HOST_CALL, module)


def export_for_accelerators(jitted, *arguments):
    """The text of one module that holds the code for both CUDA and TPU."""
    return export.export(jitted, platforms=["cuda", "tpu"])(*arguments).mlir_module()
