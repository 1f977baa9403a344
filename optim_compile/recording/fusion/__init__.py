"""From a tape of torch calls to kernels, with torch's own ops between them."""
