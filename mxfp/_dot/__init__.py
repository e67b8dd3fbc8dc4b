"""The quantized dot, the einsum and the ragged dot, with their gradients."""
