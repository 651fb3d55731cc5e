"""What the steps that quantize share: finding the weights, and rewriting the nodes that read them."""
