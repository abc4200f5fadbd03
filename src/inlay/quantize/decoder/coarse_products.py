"""Keep a few loud neurons from setting the steps of an MLP's products, on chips whose products are coarse.

On such a chip a product with 16-bit activations has fewer than 12 good bits, while elementwise operators keep all 16.
So the loud outputs are divided down by their weights' own scales, which is free, and multiplied up after the product.
"""

import numpy as np

from inlay.graph.encodings import Encoding
from inlay.graph.quantized import QuantizedWeight
from inlay.quantize.decoder.names import equalized_product, output_factors
from inlay.quantize.decoder.quantized_layer import QuantizedLayer

# In peaks of the median neuron, these are where equalizing starts to pay, and what the loud ones are brought down to.
_LOUD = 8.0
_CEILING = 3.0
# This is more than a tensor's headroom, as one neuron's peak is less sure than the largest of all.
_HEADROOM = 2.0


def equalize_products(layer: QuantizedLayer) -> list[str]:
    """Change the layer's matrices, vectors and encodings. Returns the names of the matrices that were changed."""
    changed = []
    for name, (read, made) in layer.products.items():
        peaks = layer.channel_peaks.get(made)
        if peaks is None:
            continue
        median = np.median(peaks)
        has_loud_neurons = median > 0 and peaks.max() > _LOUD * median
        if not has_loud_neurons:
            continue
        ceiling = _CEILING * float(median)
        wanted = np.maximum(peaks / ceiling, 1)
        # The weights are divided by exactly what the graph will multiply by.
        encoding = Encoding.uint16(0.0, float(wanted.max()))
        factors = np.maximum(encoding.quantize(wanted), 1) * encoding.scale
        layer.vectors[output_factors(name)] = factors
        for matrices in (layer.wide, layer.narrow):
            if name in matrices:
                matrices[name] = QuantizedWeight.symmetric(matrices[name].integers, matrices[name].scale / factors, 1)
        layer.encodings[equalized_product(made)] = Encoding.centred_uint16(_HEADROOM * ceiling)
        layer.products[name] = read, equalized_product(made)
        changed.append(name)
    return changed
