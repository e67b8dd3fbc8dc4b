"""Which matmul reads which weight, and what kind of matmul it is."""
